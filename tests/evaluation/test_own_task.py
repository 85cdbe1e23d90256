"""`--prompts`, against transformers' own loss and `generate`."""

import json
import re

import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.data.probes.long_tasks import task_sample
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.own_task import task_figures, tokenize_task
from manyheads.evaluation.reading import greedy_replies
from manyheads.files.text.prompts import read_prompts
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model

from support.tiny import prose, tiny_folder, tiny_model, tiny_tokenizer

SLICE = {"remove_heads": "L0H1", "fit": "none", "tokens": 64, "context": 16}
TEMPLATE = "<s>{{ messages[0].content }}{% if add_generation_prompt %} A:{% endif %}"


def reply_of(model, tokenizer, prompt, tokens):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    written = model.generate(ids, max_new_tokens=tokens, do_sample=False)[0]
    return tokenizer.decode(written[1:] if model.config.is_encoder_decoder else written[ids.shape[1] :])


def summed_loss(model, tokenizer, row):
    prompt, answer = (
        tokenizer(row["prompt"]).input_ids,
        tokenizer(row["answer"], add_special_tokens=False).input_ids,
    )
    if model.config.is_encoder_decoder:
        return len(answer) * model(torch.tensor([prompt]), labels=torch.tensor([answer])).loss.item(), len(
            answer
        )
    labels = torch.tensor([[-100] * len(prompt) + answer])
    return len(answer) * model(torch.tensor([prompt + answer]), labels=labels).loss.item(), len(answer)


@pytest.mark.parametrize(("family", "head"), [("llama", "L0H1"), ("t5", "dec.L0H1")])
def test_accuracy_and_loss_are_those_of_transformers(family, head):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    rows = [
        {"prompt": line[:length].rstrip() + ".", "answer": " zebra"}
        for line, length in zip(prose(), (20, 200, 45, 30), strict=False)
    ]
    for row in rows[:3]:  # a word from within the model's own reply
        words = re.findall("[a-z]{2,}", reply_of(model, tokenizer, row["prompt"], 24))
        row["answer"] = f" {words[-1]}" if words else row["answer"]
    edited = manyheads.prune(model, tokenizer=tokenizer, prompts=rows, **SLICE | {"remove_heads": head})
    for each, figures in ((model, edited.before), (edited.model, edited.after)):
        losses, lengths = zip(*(summed_loss(each, tokenizer, row) for row in rows), strict=True)
        right = [
            row["answer"].strip() in reply_of(each, tokenizer, row["prompt"], length + 32)
            for row, length in zip(rows, lengths, strict=True)
        ]
        expected = {"accuracy": sum(right) / 4, "loss": sum(losses) / sum(lengths), "prompts": 4}
        assert figures.task == pytest.approx(expected, rel=1e-4)
    assert family == "t5" or edited.before.task["accuracy"] == 0.75


@pytest.mark.parametrize(
    "command",
    [
        ["prune", "--remove=25%", "--fit=none", "-o", "out"],
        ["share", "--kv-heads=1", "--method=mean", "-o", "out"],
        ["heal", "--teacher=model", "--steps=1", "-o", "out"],
        ["window", "--cache=80%", "-o", "out"],
        ["compare", "model"],
    ],
)
def test_every_edit_and_compare_score_chats_and_texts_alike(cli, tmp_path, command):
    tiny_folder(tmp_path / "model", "llama")
    (tmp_path / "model/chat_template.jinja").write_text(TEMPLATE)
    rows = [
        {
            "messages": [{"role": "user", "content": "Who?"}],
            "completion": [{"role": "assistant", "content": " the"}],
        },
        {"prompt": "Who? A:", "answer": " the"},
    ]
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cli(
        command[0], "model", *command[1:], "--prompts=task.jsonl", "--tokens=128", "--context=64", "--json"
    ).json
    first, second = result.get("models") or (result["before"], result["after"])
    loss, length = summed_loss(tiny_model("llama"), tiny_tokenizer("llama"), rows[1])
    assert first["task"]["loss"] == pytest.approx(loss / length, rel=1e-4)
    assert second["task"]["prompts"] == 2


def test_prompts_are_never_cut_never_calibrated_on_and_need_a_model_that_writes(cli, tmp_path):
    rows = [{"prompt": prose()[0] * 9, "answer": " the"}]
    with pytest.raises(ManyheadsError, match=r"prompts\[0\] needs .* never cut"):
        manyheads.prune(tiny_model("llama"), tokenizer=tiny_tokenizer("llama"), prompts=rows, **SLICE)
    with pytest.raises(ManyheadsError, match="masked language model"):
        manyheads.prune(tiny_model("bert"), tokenizer=tiny_tokenizer("bert"), prompts=rows, **SLICE)
    (tmp_path / "task.jsonl").write_text(json.dumps({"prompt": "Who was it?", "completion": " the cat"}))
    command = "prune", tiny_folder(tmp_path / "model", "llama"), "--remove=25%", "-o", "out"
    assert "would flatter" in cli(*command, "--prompts=task.jsonl", "--data=task.jsonl").error


@pytest.mark.hub
def test_a_real_chat_model_is_asked_through_its_template():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    rows = [{"messages": chat, "answer": answer} for answer in ("Paris", "Lisbon")]
    with open_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, LoadOptions()) as hooked:
        # Its reply is a whole sentence, which holds the answer without beginning with it.
        assert task_figures(hooked, tokenize_task(hooked, read_prompts(rows)))["accuracy"] == 0.5
        [paris] = hooked.tokenizer(" Paris").input_ids
        with pytest.raises(ManyheadsError, match="token"):
            tokenize_task(hooked, read_prompts([{"prompt": "The capital of France is", "answer": paris}]))
        sample = task_sample(Tokenizing(hooked), "many_keys", [0], 320, "0")
        question = sample.questions[0]
        [reply] = greedy_replies(hooked, [[*sample.text, *question.ids]], [10])
    assert question.scores(reply) == [1]
