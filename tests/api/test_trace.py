import json

import pytest
import torch
from transformers import AutoTokenizer

import manyheads
from manyheads import ManyheadsError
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


def test_long_answers_are_compared_where_they_first_differ():
    model = tiny_model("gpt2")
    long = trace(model, [{"prompt": "It was", "answer": " in a house", "wrong": " in the sea"}])
    short = trace(model, [{"prompt": "It was in", "answer": " a", "wrong": " the"}])
    assert effects(long) == effects(short)
    assert (short.notes, short["L0H0"].patch_effect) == ([], None)
    assert "several tokens" in long.notes[0]
    assert "no space" in trace(model, [{"prompt": "It was in", "answer": "a", "wrong": "b"}]).notes[0]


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
        assert head == {"id": inspected["id"]} | {
            key: inspected["scores"][key] for key in ("direct_effect", "patch_effect")
        }
    assert "Patch effect" in cli("trace", folder, "--prompts", "p.jsonl").out
    assert "<td>L0H0</td>" in manyheads.trace(folder, prompts="p.jsonl")._repr_html_()
    (tmp_path / "p.jsonl").write_text(lines + '{"prompt": "It"}\n')
    assert "p.jsonl line 3" in cli("trace", folder, "--prompts", "p.jsonl").error


@pytest.mark.hub
def test_gpt2_equals_transformer_lens(test_data):
    reference = json.loads((test_data / "reference/gpt2.json").read_text())["ioi"]
    decode = AutoTokenizer.from_pretrained("openai-community/gpt2").decode
    columns = zip(reference["prompts"], reference["correct_ids"], reference["incorrect_ids"], strict=True)
    rows = [
        {"prompt": text, "answer": decode([right]), "wrong": decode([wrong])}
        for text, right, wrong in columns
    ]
    traced = manyheads.trace("openai-community/gpt2", prompts=rows)
    assert traced.logit_difference == pytest.approx(reference["mean_logit_diff"], abs=1e-3)
    expected = [score for row in reference["scores"] for score in row]
    assert [head.direct_effect for head in traced.heads] == pytest.approx(expected, abs=1e-2)
