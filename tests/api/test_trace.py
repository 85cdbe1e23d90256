import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import manyheads
from manyheads import ManyheadsError
from manyheads.models.hooks.residual import add_mlp_hook
from manyheads.models.hooks.sites import add_hook, recording
from manyheads.models.weights.norms import Streams
from manyheads.models.weights.views import read_weights, write_weights

from support.explained import reading, without_biases
from support.hand_built import hand_built
from support.tiny import FAMILIES, tiny_folder, tiny_model, tiny_tokenizer

ROWS = [
    {"prompt": "It was in the", "answer": " a", "wrong": " the", "corrupt": "It was of the"},
    {
        "prompt": "and to the water and the sea of",
        "answer": " the",
        "wrong": " to",
        "corrupt": "and of the water and the sea in",
    },
]


def trace(model, rows=ROWS):
    return manyheads.trace(model, tokenizer=tiny_tokenizer(model.config.model_type), prompts=rows)


def effects(traced):
    return [effect for head in traced.heads for effect in (head.direct_effect, head.patch_effect)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("model"), "gpt2")


# DistilBERT's classifier has a ReLU, across which nothing adds up.
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "distilbert"])
def test_direct_effects_add_up_to_the_logit_difference(family):
    """With no biases and no MLPs, the heads and the embedding are all that there is."""
    encoder = "bert" in family
    settings = {"final_logit_softcapping": None} if family == "gemma2" else {}
    settings = {"id2label": {0: " a", 1: " the"}} if encoder else settings
    model = without_biases(tiny_model(family, "ForSequenceClassification" if encoder else None, **settings))
    for name, parameter in model.named_parameters():
        if "c_fc" in name or (parameter.ndim == 2 and 48 in parameter.shape and "att" not in name.lower()):
            parameter.data.zero_()
        elif encoder and ("pooler" in name or "classifier.dense" in name):
            parameter.data *= 1e-2  # keeps tanh linear
    row = ROWS[0] | ({"answer": "0", "wrong": "1"} if encoder else {})
    with reading(model) as tokenizing:
        hooked = tokenizing.hooked
        layers = [layer for layer in hooked.layers if layer.in_decoder == hooked.has_decoder]
        norms = Streams(hooked).norms[hooked.has_decoder]
    traced = trace(model, [row])

    # The embedding's part: run again without the heads, every norm dividing by what it did before.
    divisors = {}

    def as_before(norm):
        def hook(module, inputs, _):
            return norm.passed(inputs[0]) / divisors.setdefault(module, norm.divisor(inputs[0]))

        return hook

    for norm in norms:
        norm.module.register_forward_hook(as_before(norm))
    row = row | {"corrupt": None}
    trace(model, [row])
    with torch.no_grad():
        for layer in layers:
            weights = read_weights(layer)
            weights.W_O.zero_()
            write_weights(layer, weights)
    remainder = trace(model, [row]).logit_difference
    total = sum(head.direct_effect or 0 for head in traced.heads)
    assert total == pytest.approx(traced.logit_difference - remainder, rel=2e-3)
    assert traced["embed"].direct_effect == pytest.approx(remainder, abs=2e-3 * abs(total), rel=2e-3)
    assert all((head.direct_effect is None) == head.id.startswith("enc") for head in traced.heads)


def test_a_patch_effect_is_what_a_hook_on_the_plain_model_gives():
    model, tokenizer, row = tiny_model("llama"), tiny_tokenizer("llama"), ROWS[1]
    clean, corrupt = (torch.tensor([tokenizer(row[key])["input_ids"]]) for key in ("prompt", "corrupt"))
    answer, wrong = (tokenizer(row[key])["input_ids"][1] for key in ("answer", "wrong"))
    traced, z = trace(model, [row]), {}

    def difference(ids):
        logits = model(ids).logits[0, -1]
        return (logits[answer] - logits[wrong]).item()

    with reading(model) as tokenizing:
        with recording(tokenizing.hooked.layers, "z") as z:
            assert traced.corrupt_logit_difference == pytest.approx(difference(corrupt), abs=1e-5)
        intact = difference(clean)
        for layer in z:
            with add_hook(
                [layer], "z", lambda layer, own: own.index_copy(2, torch.tensor([2]), z[layer][:, :, 2:3])
            ):
                assert traced[f"L{layer.index}H2"].patch_effect == pytest.approx(
                    intact - difference(clean), abs=1e-5
                )


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "bart"])
def test_prompts_of_different_lengths_give_the_mean_of_each_alone(family):
    rows = [*ROWS, ROWS[0] | {"corrupt": "It was not at all in the"}, ROWS[1] | {"corrupt": "of"}]
    if family == "bert":
        rows = [row | {key: f"{row[key]}<mask> end" for key in ("prompt", "corrupt")} for row in rows]
    model = tiny_model(family)
    together, alone = trace(model, rows), [effects(trace(model, [row])) for row in rows]
    expected = [None if None in each else sum(each) / len(rows) for each in zip(*alone, strict=True)]
    assert effects(together) == pytest.approx(expected, abs=1e-5)
    assert "another length" in together.notes[0]


def test_the_hand_built_circuit_is_traced():
    row = {"prompt": " of a in to of", "answer": " a", "wrong": " and", "corrupt": " of and in to of"}
    traced = trace(hand_built(), [row])
    assert [head.id for head in traced.heads if abs(head.direct_effect) > 1e-3] == ["L1H0"]
    assert traced["L1H0"].patch_effect == pytest.approx(
        traced.logit_difference - traced.corrupt_logit_difference, rel=1e-3
    )
    assert traced.accuracy == 1


def log_probability(model, prompt, answer):
    tokenizer = tiny_tokenizer(model.config.model_type)
    if model.config.is_encoder_decoder:
        labels = tokenizer(answer, add_special_tokens=False, return_tensors="pt").input_ids
        return -model(**tokenizer(prompt, return_tensors="pt"), labels=labels).loss.item() * labels.numel()
    ids = tokenizer(prompt + answer, return_tensors="pt").input_ids
    by_token = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return by_token[len(tokenizer(prompt).input_ids) - 1 :].sum().item()


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_answers_of_several_tokens_and_lists_count_by_their_whole_probability(family):
    model = tiny_model(family)
    long = ROWS[0] | {"answer": " in a house", "wrong": " in the sea"}
    traced = trace(model, [long, ROWS[1]])
    expected = [
        log_probability(model, row["prompt"], row["answer"])
        - log_probability(model, row["prompt"], row["wrong"])
        for row in (long, ROWS[1])
    ]
    assert traced.metric_by_prompt == pytest.approx(expected, abs=1e-4)
    assert traced.metric == "log-probability difference"

    listed = ROWS[0] | {"answer": [" a", " of a", " of the"], "wrong": [" the", " to a"]}
    traced = trace(model, [listed])
    for key, found in (("prompt", traced.logit_difference), ("corrupt", traced.corrupt_logit_difference)):
        right, wrong = (
            sum(math.exp(log_probability(model, listed[key], answer)) for answer in listed[side])
            for side in ("answer", "wrong")
        )
        assert found == pytest.approx(right - wrong, rel=1e-4)


def test_an_answer_alone_counts_by_its_log_probability_and_is_right_where_it_is_the_likeliest():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer("llama")
    favourite = tokenizer(" the").input_ids[-1]
    lift = 50 * (torch.arange(model.config.vocab_size) == favourite)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + lift)
    rows = [{"prompt": "It was in", "answer": answer} for answer in (" the", " the the", " the sea", " a")]
    traced = trace(model, rows)
    expected = [log_probability(model, row["prompt"], row["answer"]) for row in rows]
    assert traced.metric_by_prompt == pytest.approx(expected, abs=1e-4)
    assert (traced.metric, traced.accuracy) == ("log-probability", 0.5)
    assert "mix two metrics (prompts[1])" in " ".join(trace(model, [ROWS[0], rows[0]]).notes)


def test_the_row_for_biases_is_what_the_biases_write():
    model, tokenizer, row = tiny_model("gpt_neox"), tiny_tokenizer(), ROWS[0]
    traced, norm, streams = trace(model, [row]), model.gpt_neox.final_layer_norm, []
    with torch.no_grad(), norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0, -1])):
        model(torch.tensor([[tokenizer.bos_token_id, *tokenizer(row["prompt"]).input_ids]]))
    answer, wrong = (
        model.get_output_embeddings().weight[tokenizer(row[key]).input_ids[0]] for key in ("answer", "wrong")
    )
    written = sum(layer.attention.dense.bias for layer in model.gpt_neox.layers)
    normed = (written - written.mean()) / (
        streams[0].var(correction=0) + norm.eps
    ).sqrt() * norm.weight + norm.bias
    assert traced["bias"].direct_effect == pytest.approx((normed @ (answer - wrong)).item(), abs=1e-4)
    assert abs(traced["bias"].direct_effect) > 1e-2


def test_a_metric_of_the_users_gets_the_rows_and_needs_no_answers():
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer()
    ids = {word: tokenizer(word).input_ids[0] for word in (" a", " the", " to")}
    rows = [
        {"prompt": row["prompt"], "corrupt": row["corrupt"], "pair": (ids[row["answer"]], ids[row["wrong"]])}
        for row in reversed(ROWS)
    ]

    def lead(logits, rows):
        return [
            row_logits[row["pair"][0]] - row_logits[row["pair"][1]]
            for row_logits, row in zip(logits, rows, strict=True)
        ]

    traced = manyheads.trace(model, tokenizer=tokenizer, prompts=rows, metric=lead)
    assert effects(traced) == pytest.approx(effects(trace(model)), abs=1e-5)
    assert traced.metric == "lead"
    in_numpy = manyheads.trace(
        model, tokenizer=tokenizer, prompts=rows, metric=lambda logits, _: logits.numpy()[:, 9]
    )
    assert in_numpy["L1H0"].direct_effect is None
    assert in_numpy["L1H0"].patch_effect
    with pytest.raises(ManyheadsError, match="take no mean"):
        manyheads.trace(model, tokenizer=tokenizer, prompts=rows, metric=lambda logits, _: logits.mean())


def test_effects_come_by_prompt_with_their_standard_error():
    model = tiny_model("gpt2")
    rows = [ROWS[1], ROWS[0] | {"corrupt": None}, ROWS[0]]
    traced = trace(model, rows)
    alone = [trace(model, [row]) for row in rows]
    for name in ("L0H1", "MLP1"):
        assert traced[name].direct_by_prompt == pytest.approx(
            [one[name].direct_effect for one in alone], abs=1e-5
        )
        assert traced[name].patch_by_prompt == pytest.approx(
            [one[name].patch_effect for one in alone], abs=1e-5
        )
        first, _, last = traced[name].patch_by_prompt
        assert traced[name].patch_error == pytest.approx(abs(first - last) / 2)
    assert traced.to_frame().loc["L0H1", "patch_effect"] == traced["L0H1"].patch_effect
    assert len(traced.to_frame("prompts")) == 3 * 12


def test_an_effect_by_position_is_what_patch_gives_there():
    model, tokenizer, row = tiny_model("llama").requires_grad_(False), tiny_tokenizer("llama"), ROWS[1]
    traced = manyheads.trace(model, tokenizer=tokenizer, prompts=[row], by_position=True)
    clean, corrupt = (tokenizer(row[key], return_tensors="pt").input_ids for key in ("prompt", "corrupt"))
    answer, wrong = (tokenizer(row[key]).input_ids[1] for key in ("answer", "wrong"))

    def loss():
        logits = model(clean).logits[0, -1]
        return traced.logit_difference - (logits[answer] - logits[wrong]).item()

    mlp, outputs = model.model.layers[0].mlp, []
    with (
        manyheads.capture(model, "L0H2") as seen,
        mlp.register_forward_hook(lambda *call: outputs.append(call[2])),
    ):
        model(corrupt)
    for index, position in enumerate(traced.positions):
        with manyheads.patch(model, {"L0H2": seen["L0H2"].z}, positions=position):
            assert traced["L0H2"].patch_by_position[index] == pytest.approx(loss(), abs=1e-5)
        there = (torch.arange(clean.shape[1]) == index)[:, None]
        with mlp.register_forward_hook(lambda *call, there=there: torch.where(there, outputs[0], call[2])):
            assert traced["MLP0"].patch_by_position[index] == pytest.approx(loss(), abs=1e-5)
    assert "".join(traced.tokens) == "<s>" + row["prompt"]
    assert traced.plot("positions").axes[0].get_xticklabels()[-1].get_text() == "of"


@pytest.mark.parametrize("family", ["gemma2", "opt", "bert"])
def test_the_mlps_direct_effects_are_part_of_the_sum(family):
    """Without biases, and with each norm's divisor held, the embedding's part is all that is left."""
    settings = {"gemma2": {"final_logit_softcapping": None}}.get(family, {})
    encoder = family == "bert"
    model = without_biases(tiny_model(family, "ForSequenceClassification" if encoder else None, **settings))
    if encoder:
        model.bert.pooler.dense.weight.data *= 1e-2  # keeps tanh linear
    row = {"prompt": "It was in the"} | (
        {"answer": "0", "wrong": "1"} if encoder else {"answer": " a", "wrong": " the"}
    )
    traced, divisors = trace(model, [row]), {}
    with reading(model) as tokenizing:
        layers, norms = tokenizing.hooked.layers, Streams(tokenizing.hooked).norms[False]

    def as_before(norm, module, inputs, _):
        return norm.passed(inputs[0]) / divisors.setdefault(module, norm.divisor(inputs[0]))

    for norm in norms:
        norm.module.register_forward_hook(partial(as_before, norm))
    trace(model, [row])
    with add_hook(layers, "z", lambda _, z: 0 * z), add_mlp_hook(layers, lambda _, output: 0 * output):
        remainder = trace(model, [row]).logit_difference
    total = sum(node.direct_effect for node in traced.heads + traced.mlps)
    assert total == pytest.approx(traced.logit_difference - remainder, rel=2e-3)
    assert all(mlp.direct_effect for mlp in traced.mlps)


def test_the_advice_for_an_embedding_model_can_be_followed():
    model = tiny_model("bert", "Base", num_hidden_layers=1)
    with pytest.raises(ManyheadsError, match="use inspect, without prompts"):
        trace(model)
    assert len(manyheads.inspect(model, tokenizer=tiny_tokenizer("bert"), tokens=32).heads) == 4


def test_the_advice_for_a_regression_model_can_be_followed():
    model = tiny_model("bert", "ForSequenceClassification", num_labels=1)
    with pytest.raises(ManyheadsError, match="pass metric="):
        trace(model)
    traced = manyheads.trace(
        model, tokenizer=tiny_tokenizer("bert"), prompts=ROWS, metric=lambda score, _: score
    )
    assert traced["L0H0"].patch_effect


def test_a_family_outside_the_table_can_still_be_patched():
    model, tokenizer = tiny_model("olmo"), tiny_tokenizer()
    traced = manyheads.trace(model, tokenizer=tokenizer, prompts=ROWS)
    assert all(head.direct_effect is None and head.patch_effect for head in traced.heads)
    with pytest.raises(ManyheadsError, match="not in the family table"):
        manyheads.trace(model, tokenizer=tokenizer, prompts=[ROWS[0] | {"corrupt": None}])


@pytest.mark.parametrize(
    ("family", "auto", "change", "cause"),
    [
        ("gpt2", None, {"wrong": " a house"}, r"prompts\[1\].*one begins the other"),
        ("gpt2", None, {"corrupt": " the" * 200}, r"prompts\[1\]: the corrupt has 201 tokens"),
        ("bert", None, {}, r"prompts\[0\].*must hold <mask> once"),
        ("bert", "ForSequenceClassification", {}, "not one of the model's: 0 or LABEL_0"),
        ("bert", "Base", {}, "without a task head"),
    ],
)
def test_prompts_that_cannot_be_traced_are_refused_by_name(family, auto, change, cause):
    with pytest.raises(ManyheadsError, match=cause):
        trace(tiny_model(family, auto), [ROWS[0], ROWS[0] | change])


def test_a_mask_stands_for_one_token():
    with pytest.raises(ManyheadsError, match=r"' a house' is \d tokens"):
        trace(tiny_model("bert"), [{"prompt": "in<mask>", "answer": " a house", "wrong": " the"}])


def test_the_command_and_the_census_agree(cli, folder, tmp_path):
    lines = "".join(json.dumps(row) + "\n" for row in ROWS)
    (tmp_path / "p.jsonl").write_text(lines)
    traced = cli("trace", folder, "--prompts", "p.jsonl", "--json").json
    census = cli("inspect", folder, "--prompts", "p.jsonl", "--tokens", 64, "--json").json
    for head, inspected in zip(traced["heads"], census["heads"], strict=True):
        assert all(head[key] == inspected["scores"][key] for key in ("direct_effect", "patch_effect"))
    assert "Patch effect" in cli("trace", folder, "--prompts", "p.jsonl").out
    assert "<td>L0H0</td>" in manyheads.trace(folder, prompts="p.jsonl")._repr_html_()
    (tmp_path / "p.jsonl").write_text(lines + '{"prompt": "It"}\n')
    assert "p.jsonl line 3" in cli("trace", folder, "--prompts", "p.jsonl").error


@pytest.fixture(scope="module")
def gpt2():
    return manyheads.load("openai-community/gpt2")


@pytest.mark.hub
def test_gpt2_equals_transformer_lens(gpt2, test_data):
    reference = json.loads((test_data / "reference/gpt2.json").read_text())["ioi"]
    decode = AutoTokenizer.from_pretrained("openai-community/gpt2").decode
    columns = zip(reference["prompts"], reference["correct_ids"], reference["incorrect_ids"], strict=True)
    rows = [
        {"prompt": text, "answer": decode([right]), "wrong": decode([wrong])}
        for text, right, wrong in columns
    ]
    traced = manyheads.trace(gpt2, prompts=rows)
    assert traced.logit_difference == pytest.approx(reference["mean_logit_diff"], abs=1e-3)
    expected = [score for row in reference["scores"] for score in row]
    assert [head.direct_effect for head in traced.heads] == pytest.approx(expected, abs=1e-2)


@pytest.mark.hub
def test_token_ids_are_refused_as_answers_and_numbers_are_not(gpt2):
    with pytest.raises(ManyheadsError, match=r"line 2.*look like token ids.*' Rose'"):
        manyheads.trace(gpt2, prompts=Path(__file__).parents[1] / "faults/token-id-answers.csv")
    years = {"prompt": "The Second World War ended in ", "answer": 1945, "wrong": 1939}
    assert manyheads.trace(gpt2, prompts=[years]).accuracy == 1


@pytest.mark.hub
def test_a_chat_model_reads_a_plain_prompt_after_its_base_models_start_token():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = manyheads.load(name, dtype="fp32"), AutoTokenizer.from_pretrained(name)
    row = {"prompt": "France has its capital in", "answer": " Paris"}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "answer": "Hello"}
    traced = manyheads.trace(model, prompts=[row])
    ids = tokenizer(f"<|endoftext|>{row['prompt']} Paris", return_tensors="pt").input_ids
    expected = model(ids).logits[0, -2].log_softmax(-1)[ids[0, -1]].item()
    assert (traced.start_token, traced.logit_difference) == (
        "<|endoftext|>",
        pytest.approx(expected, abs=1e-3),
    )
    typed = {"prompt": "<|im_start|>user", "answer": " said"}
    assert manyheads.trace(model, prompts=[chat, typed]).start_token == "<|im_start|>"
