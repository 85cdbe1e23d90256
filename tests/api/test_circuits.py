import json
import runpy
from pathlib import Path

import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.analysis.circuits.assembly import CircuitOptions, read_wiring
from manyheads.data.tokenizing import Tokenizing
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model

from support.hand_built import hand_built
from support.tiny import tiny_folder, tiny_model, tiny_tokenizer


def circuits(model, **settings):
    return manyheads.circuits(model, tokenizer=tiny_tokenizer(model.config.model_type), tokens=64, **settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("model"), "llama")


def test_the_hand_built_induction_circuit_is_found_and_confirmed():
    found = circuits(hand_built())
    (circuit,) = found.induction_circuits
    assert (circuit.upstream, circuit.downstream, circuit.confirmed) == ("L0H0", "L1H0", True)
    assert circuit.induction > 0.95 > 0.1 > circuit.ablated
    reader = found["L1H0"]
    assert (reader.composes_with["k"][0].id, found["L0H0"].feeds["k"][0].id) == ("L0H0", "L1H0")
    # Two identities of rank 64 meet at 8 / (8 * 8), and no other port reads what L0H0 writes.
    assert reader.composes_with["k"][0].score == pytest.approx(circuit.composition, abs=1e-5)
    assert circuit.composition == pytest.approx(1 / 8, abs=2e-3)
    assert reader.composes_with["q"][0].score < found.chance / 4
    assert reader.ov_copying == pytest.approx(1, abs=1e-3)
    for pairs in (reader.writes, found["L0H1"].looks_for):
        assert len(pairs) > 3
        assert all(token == partner for token, partner in pairs)
    assert (reader.promotes_attended, reader.suppresses_attended) == (1, 0)
    dead = found["L1H3"]
    assert (dead.ov_norm, dead.writes, dead.suppresses, dead.promotes_attended) == (0, [], [], 0)


def test_a_head_that_writes_the_opposite_suppresses_what_it_attends_to():
    model = hand_built()
    model.transformer.h[1].attn.c_proj.weight.data *= -1
    found = circuits(model)
    head = found["L1H0"]
    assert (head.promotes_attended, head.suppresses_attended) == (0, 1)
    assert len(head.suppresses) > 3
    assert all(token == partner for token, partner in head.suppresses)
    assert "<td>Suppresses</td><td>L1H0 100%</td>" in found._repr_html_()


def test_copying_ignores_what_is_added_to_every_logit():
    model = tiny_model("gpt_neox", tie_word_embeddings=False)
    before = [head.ov_copying for head in circuits(model).heads]
    model.get_output_embeddings().weight.data += torch.linspace(-1, 1, model.config.hidden_size)
    assert [head.ov_copying for head in circuits(model).heads] == pytest.approx(before, abs=1e-3)


def test_a_link_that_ablation_does_not_bear_out_is_unconfirmed():
    model = hand_built()
    attention = model.transformer.h[0].attn
    # L0H1 becomes a second previous-token head, which writes to the same place but far too faintly to matter.
    by_head = attention.c_attn.weight.data.view(256, 3, 4, 64)
    by_head[:, :, 1] = by_head[:, :, 0]
    attention.c_proj.weight.data[64:128] = 1e-3 * attention.c_proj.weight.data[:64]
    found = circuits(model)
    assert [(each.upstream, each.confirmed) for each in found.induction_circuits] == [
        ("L0H0", True),
        ("L0H1", False),
    ]
    likeness = found.likeness["L0"]
    assert (likeness.pattern[0][1], likeness.output[0][1]) == pytest.approx((1, 1), abs=1e-4)
    assert likeness.pattern[0][2] == pytest.approx(0, abs=0.02)


def test_random_heads_compose_at_about_chance():
    found = circuits(tiny_model("llama", hidden_size=128))
    scores = [partner.score for head in found.heads for partner in head.composes_with["v"]]
    assert len(scores) == 16
    assert sum(scores) / 16 == pytest.approx(found.chance, rel=0.1)


def test_bfloat16_weights_give_the_figures_of_their_float32_copy():
    model = tiny_model("gpt2").bfloat16()
    half, full = circuits(model, dtype="bf16").heads, circuits(model.float()).heads
    # A deep head's words pass the first block, which runs in the model's own precision.
    assert half[:4] == full[:4]
    for name in ("ov_copying", "qk_spectrum", "ov_spectrum", "composes_with"):
        assert [getattr(head, name) for head in half] == [getattr(head, name) for head in full]


@pytest.mark.parametrize(
    ("family", "auto", "cause"),
    [
        ("llama", None, "RoPE"),
        ("qwen3", None, "QK-norm"),
        ("gemma2", None, "norm after attention"),
        ("bert", None, "post-norm"),
        ("bert", "Base", "no trained unembedding"),
    ],
)
def test_what_is_approximate_is_said(family, auto, cause):
    assert cause in " ".join(circuits(tiny_model(family, auto)).notes)


def test_quantised_weights_are_refused_by_name():
    model = tiny_model("llama")
    model.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(ManyheadsError, match="quantised"):
        circuits(model)


def test_the_command_gives_all_heads_or_one(cli, folder):
    whole = cli("circuits", folder, "--json").json
    assert (whole["format_version"], whole["offset"], len(whole["heads"])) == (1, 0, 8)
    (one,) = cli("circuits", folder, "--head", "1.2", "--json").json["heads"]
    assert one["id"] == "L1H2"
    assert one["composes_with"] == whole["heads"][6]["composes_with"]
    assert one["ov_norm"] == pytest.approx(torch.tensor(one["ov_spectrum"]).norm().item())
    for partners in one["composes_with"].values():
        scores = [partner["score"] for partner in partners]
        assert (len(scores), scores) == (4, sorted(scores, reverse=True))
    (far,) = cli("circuits", folder, "--head", "L1H2", "--offset", 20, "--json").json["heads"]
    assert far["composes_with"]["v"] == one["composes_with"]["v"]
    assert far["qk_spectrum"] != pytest.approx(one["qk_spectrum"], rel=1e-3)
    assert "Strongest links" in cli("circuits", folder).out
    assert "Looks for" in cli("circuits", folder, "--head", "L1H2").out
    assert "<td>OV norm</td>" in manyheads.circuits(folder, head="L0H0")._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--head", "L9H9"], "no head L9H9"),
        (["--head", " "], "names no head"),
        (["--offset", "160"], "0 to 159"),
    ],
)
def test_bad_input_gets_one_error(cli, folder, arguments, cause):
    assert cause in cli("circuits", folder, *arguments).error


def test_an_offset_needs_rope():
    with pytest.raises(ManyheadsError, match="no RoPE"):
        circuits(tiny_model("gpt2"), offset=1)


@pytest.mark.hub
def test_gpt2_equals_transformer_lens(test_data):
    reference = json.loads((test_data / "reference/gpt2.json").read_text())
    with open_model("openai-community/gpt2", None, LoadOptions()) as hooked:
        wiring = read_wiring(Tokenizing(hooked), {}, {}, 0, CircuitOptions(partners=None, words=64))
    copying = [score for row in reference["copying"] for score in row]
    assert [head.ov_copying for head in wiring.heads.values()] == pytest.approx(copying, abs=1e-3)
    for port in "qkv":
        found = torch.zeros(144, 144)
        for column, head in enumerate(wiring.heads.values()):
            for partner in head.composes_with[port]:
                found[12 * partner.head.layer + partner.head.head, column] = partner.score
        torch.testing.assert_close(
            found, torch.tensor(reference["composition"][port.upper()]), atol=1e-4, rtol=0
        )


@pytest.mark.hub
@pytest.mark.slow
def test_the_example_shows_gpt2s_copy_suppression():
    """McDougall et al. 2023. With plain embeddings, the share from the weights is near 0."""
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/copy_suppression.py"))
    head, place = names["head"], names["place"]
    assert head.suppresses_attended > 0.7
    assert head.promotes_attended < 0.02
    assert (place.key, place.suppresses[0]) == (" love", " love")
    assert {token.strip().lower() for token in names["lowered"]} == {"love"}
