"""Path patching, denoising and marks."""

import json

import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.analysis.tracing.patching import _ByBlocks, _WholeModel
from manyheads.analysis.tracing.receivers import find_receivers
from manyheads.analysis.tracing.task import PromptBatch
from manyheads.data.prompts import tokenize_prompts
from manyheads.files.text.prompts import read_prompts
from manyheads.models.hooks.graph import Decoder
from manyheads.plan import Keep

from support.explained import reading
from support.hand_built import hand_built
from support.tiny import tiny_folder, tiny_model, tiny_tokenizer
from support.windowed import windowed

ANSWERS = {"answer": " a", "wrong": " the"}
ROWS = [
    {"prompt": "It was in the", "corrupt": "It was of the", "marks": {"P": "in"}} | ANSWERS,
    {
        "prompt": "and to the water and the sea of",
        "corrupt": "and to the water of the sea of",
        "marks": {"P": ["and", 2], "N": "sea"},
    }
    | ANSWERS,
]


def trace(model, rows=ROWS, **options):
    return manyheads.trace(model, tokenizer=tiny_tokenizer(model.config.model_type), prompts=rows, **options)


@pytest.mark.parametrize("denoise", [False, True])
def test_a_path_effect_is_what_three_passes_under_patch_give(denoise):
    model, tokenizer, row = tiny_model("llama", num_hidden_layers=3), tiny_tokenizer("llama"), ROWS[1]
    traced = trace(model, [row], to="2.1.k L1H3.q", denoise=denoise)
    base, donor = (tokenizer(row[key], return_tensors="pt").input_ids for key in ("prompt", "corrupt"))
    if denoise:
        base, donor = donor, base
    answer, wrong = (tokenizer(word).input_ids[1] for word in ANSWERS.values())

    @torch.no_grad()
    def run(ids):
        with manyheads.capture(model) as seen:
            logits = model(ids).logits[0, -1]
        return (logits[answer] - logits[wrong]).item(), seen

    (before, own), (_, donated) = run(base), run(donor)
    sign = -1 if denoise else 1
    with manyheads.patch(
        model, {head.id: own[head.id].z for head in traced.heads} | {"L0H2": donated["L0H2"].z}
    ):
        arrived = run(base)[1]
    key = manyheads.patch(model, {"L2H1": arrived["L2H1"].k}, "k")
    with key, manyheads.patch(model, {"L1H3": arrived["L1H3"].q}, "q"):
        assert traced["L0H2"].path_effect == pytest.approx(sign * (before - run(base)[0]), rel=1e-2, abs=1e-6)
    with manyheads.patch(model, {"L0H2": donated["L0H2"].z}):
        assert traced["L0H2"].patch_effect == pytest.approx(sign * (before - run(base)[0]), abs=1e-5)
    assert abs(traced["L0H2"].path_effect) > 1e-5
    assert traced["L2H0"].path_effect == 0
    assert traced.corrupt_logit_difference == pytest.approx(run(base if denoise else donor)[0], abs=1e-5)


@pytest.mark.parametrize("family", ["gpt_bigcode", "gpt_neox", "opt", "qwen3", "gemma2", "gemma3_text"])
def test_patching_from_the_first_difference_equals_whole_forward_passes(family):
    """The longer prompt passes every window, and the rows differ in length, in both ways."""
    rows = [
        ROWS[1] | {"corrupt": "and to the water and the end of"},
        ROWS[0] | {"corrupt": "It was not in the", "answer": " of a"},
    ]
    with reading(tiny_model(family)) as tokenizing:
        hooked = tokenizing.hooked
        task = PromptBatch(hooked, tokenize_prompts(tokenizing, read_prompts(rows))[0])
        patchers = _ByBlocks(Decoder(hooked, "a test"), task), _WholeModel(task)
        next_to_last = [len(prompt.example) - 2 for prompt in task.prompts]
        for place, to in (
            (None, None),
            (next_to_last, "L1H0 L1H2.v"),
            (None, "MLP0 MLP1 L1H1.q"),
            (None, "logits"),
        ):
            receivers = to and find_receivers(hooked, to)
            found, expected = (torch.cat(list(patcher.losses(place, receivers))) for patcher in patchers)
            torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
            assert expected.abs().max() > 2e-4


def test_a_model_that_rounds_its_far_past_is_patched_as_it_runs():
    model, tokenizer, row = (
        windowed(tiny_model("llama"), lambda _: [Keep(1, (4, 4))] * 2),
        tiny_tokenizer("llama"),
        ROWS[1],
    )
    traced = trace(model, [row])
    with manyheads.capture(model, "L0H2") as seen:
        model(**tokenizer(row["corrupt"], return_tensors="pt"))
    with manyheads.patch(model, {"L0H2": seen["L0H2"].z}):
        patched = trace(model, [row | {"corrupt": None}]).logit_difference
    assert traced["L0H2"].patch_effect == pytest.approx(traced.logit_difference - patched, abs=1e-4)


def test_the_previous_token_head_reaches_the_induction_head_through_its_key_alone():
    row = {"prompt": " of a in to of", "answer": " a", "wrong": " and", "corrupt": " in a of to of"}
    into = {site: trace(hand_built(), [row], to=f"L1H0.{site}")["L0H0"] for site in "qkv"}
    assert into["k"].path_effect == pytest.approx(into["k"].patch_effect, rel=0.02)
    assert max(abs(into[site].path_effect) for site in "qv") < 0.02 * into["k"].path_effect


@pytest.mark.parametrize(
    ("to", "cause"),
    [
        ("L9H9.q", "no head L9H9"),
        ("L1H0.z", "cannot read 'L1H0.z'"),
        ("MLP7", "no MLP of that name"),
        ("logits,MLP1", "logits alone"),
        ([], "names no input"),
    ],
)
def test_inputs_that_the_model_lacks_are_refused(to, cause):
    with pytest.raises(ManyheadsError, match=cause):
        trace(tiny_model("gpt2"), to=to)


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_effect_at_a_mark_is_what_patch_gives_at_that_mark(side):
    model, tokenizer = tiny_model("llama").requires_grad_(False), tiny_tokenizer("llama")
    traced = trace(model, by_position=True)
    assert traced.positions == ["P", "N", "END"]
    assert traced.tokens[0] == " in| and"

    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
    clean, corrupt = (
        tokenizer([row[key] for row in ROWS], padding=True, return_tensors="pt")
        for key in ("prompt", "corrupt")
    )
    at = manyheads.marks(ROWS, tokenizer, clean)
    assert tokenizer.decode(clean.input_ids[at["P"]]) == " in and"
    answer, wrong = (tokenizer(word).input_ids[1] for word in ANSWERS.values())
    with manyheads.capture(model, "L0H2") as seen:
        model(**corrupt)
    for name, effect in zip(traced.positions, traced["L0H2"].patch_by_position, strict=True):
        with manyheads.patch(model, {"L0H2": seen["L0H2"].z}, positions=at[name]):
            logits = model(**clean).logits[at["END"]]
        losses = torch.tensor(traced.metric_by_prompt) - (logits[:, answer] - logits[:, wrong])
        assert effect == pytest.approx(losses[at[name].any(1)].mean().item(), abs=1e-5)
    with pytest.raises(ManyheadsError, match=r"prompts\[0\] is not in its row"):
        manyheads.marks(ROWS[::-1], tokenizer, clean)


def test_an_encoders_prompt_ends_on_its_closing_token_in_a_batch_as_in_a_trace():
    tokenizer = tiny_tokenizer("bert")
    batch = tokenizer([row["prompt"] for row in ROWS], padding=True, return_tensors="pt")
    assert torch.equal(
        manyheads.marks(ROWS, tokenizer, batch)["END"].int().argmax(1), batch.attention_mask.sum(1) - 1
    )


def test_without_marks_no_position_is_labelled_with_one_prompts_token():
    rows = [row | {"marks": None} for row in ROWS]
    model = tiny_model("bert")
    rows = [row | {key: f"{row[key]}<mask>" for key in ("prompt", "corrupt")} for row in rows]
    traced, longer = trace(model, rows, by_position=True), trace(model, rows[1:], by_position=True)
    assert " the| of" in traced.tokens
    assert "<mask>" in traced.tokens
    assert any("give each row `marks`" in note for note in traced.notes)
    # The shorter prompt has no first position, and does not count there as zero.
    assert traced["L0H1"].patch_by_position[0] == pytest.approx(longer["L0H1"].patch_by_position[0], abs=1e-6)


def test_the_command_reports_paths_by_mark(cli, tmp_path):
    folder = tiny_folder(tmp_path / "model", "gpt2")
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    command = "trace", folder, "--prompts", "p.jsonl", "--by-position", "--no-patching"
    found = cli(*command, "--to", "L1H0.q,1.1.k", "--to", "MLP1", "--denoise", "--json").json
    assert (found["to"], found["positions"]) == (["L1H0.q", "L1H1.k", "MLP1"], ["P", "N", "END"])
    assert all(head["path_effect"] and head["patch_effect"] is None for head in found["heads"])
    assert "Path effect" in cli(*command, "--to", "logits").out
    assert "add --to" in cli(*command).error
