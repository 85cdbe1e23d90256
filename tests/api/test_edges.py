import json

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import manyheads
from manyheads import ManyheadsError
from manyheads.models.discovery import find_layers
from manyheads.models.windows import set_keeps
from manyheads.plan import Keep

from support.hand_built import hand_built
from support.tiny import DECODERS, tiny_folder, tiny_model, tiny_tokenizer

ROWS = [
    {"prompt": f"and to {word} water and the sea of", "corrupt": corrupt, "answer": " the", "wrong": " to"}
    for word, corrupt in [
        ("the", "and to a water and the sea in"),
        ("a", "and of the sea in"),
        ("in", "and to in water and the sea of the water in"),
        ("of", "It was in"),
    ]
]


def trace(model, rows=ROWS, **options):
    return manyheads.trace(model, tokenizer=tiny_tokenizer("llama"), prompts=rows, **options)


def edited():
    """One layer has no heads, and the other has uneven groups and a window."""
    options = {"tokenizer": tiny_tokenizer("llama"), "fit": "none", "tokens": 64}
    model = manyheads.prune(tiny_model("llama"), remove_heads="0.0 0.1 0.2 0.3 1.1", **options).model
    set_keeps(find_layers(model)[1], [Keep(1), Keep()])
    return model


@pytest.mark.parametrize("family", [*DECODERS, "smollm3", "granite", "edited"])
def test_all_edges_are_the_model_and_none_are_the_corrupted_run(family):
    traced = trace(edited() if family == "edited" else tiny_model(family), edges=True)
    assert traced.circuit.edges == traced.circuit.total_edges
    assert traced.circuit.faithfulness == pytest.approx(1, abs=1e-3)
    assert traced.circuit.curve[0].edges == 0
    assert traced.circuit.curve[0].faithfulness == pytest.approx(0, abs=1e-3)


def test_the_hand_built_induction_circuit_is_found():
    row = {"prompt": " of a in to of", "answer": " a", "wrong": " and", "corrupt": " in a of to of"}
    traced = manyheads.trace(hand_built(), tokenizer=tiny_tokenizer(), prompts=[row], keep_edges=3)
    assert ("L0H0", "L1H0", "k") in [(edge.source, edge.target, edge.input) for edge in traced.edges]
    assert sorted(traced.circuit.heads) == ["L0H0", "L1H0"]
    assert traced.circuit.faithfulness == pytest.approx(1, abs=0.02)
    assert "flatters" in traced.notes[-1]


def test_faithfulness_is_measured_on_other_prompts_and_repeats_stay_together():
    rows = [row | {"answer": [" the", " of a"], "wrong": [" to"]} for row in ROWS + ROWS]
    traced = trace(tiny_model("llama"), rows, keep_edges=20)
    chosen, measured = traced.circuit.chosen_on, traced.circuit.measured_on
    assert sorted(chosen + measured) == list(range(8))
    assert not {index % 4 for index in chosen} & {index % 4 for index in measured}
    assert traced.circuit.curve[-1].faithfulness == pytest.approx(1, abs=1e-3)
    assert list(traced.to_frame("edges")) == ["from", "to", "input", "score"]
    assert traced.plot("faithfulness").axes[0].get_xlabel() == "Edges"
    figure = traced.plot("circuit")
    assert len(figure.axes[0].lines) == len(traced.edges)
    assert {text.get_text() for text in figure.axes[0].texts} >= {"embed", "logits", *traced.circuit.heads}
    assert f"{traced.circuit.faithfulness:.2f}" in figure.get_suptitle()
    with pytest.raises(ManyheadsError, match="no circuit of 19 edges was run"):
        traced.plot("circuit", edges=19)


def test_cmd_is_the_area_between_the_curve_and_one():
    circuit = trace(tiny_model("gpt2", num_hidden_layers=7), keep_edges=0, patching=False).circuit
    shares = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100
    by_size = {point.edges: point.faithfulness for point in circuit.curve}
    # Where no connected circuit has just that many edges, the next smaller one stands for it.
    sizes = [max(size for size in by_size if size <= share * circuit.total_edges) for share in shares]
    distances = np.abs([1 - by_size[size] for size in sizes])
    assert circuit.cmd == pytest.approx(
        (np.diff(shares) * (distances[1:] + distances[:-1]) / 2).sum(), abs=1e-5
    )


def test_a_long_prompt_forms_no_whole_patterns_and_its_memory_is_counted(monkeypatch):
    sizes, counted = [], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.extend(
                leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if hasattr(leaf, "shape")
            )
            return result

    monkeypatch.setattr(
        "manyheads.analysis.tracing.circuit.require_memory", lambda needed, *_: counted.append(needed)
    )
    length = 1200
    row = ROWS[0] | {
        key: " the" * length + ending for key, ending in (("prompt", " a of"), ("corrupt", " in of"))
    }
    # Ungrouped, since torch 2.7 has no fused attention for groups on a CPU, and the stock model forms patterns there.
    model = tiny_model("llama", max_position_embeddings=2048, num_key_value_heads=4)
    with Sizes():
        trace(model, [row], keep_edges=1000)
    assert max(sizes) < counted[0] < 4 * 4 * length**2  # the bytes of one layer's four patterns


def test_the_command_gives_the_edges_strongest_first_and_a_page(cli, tmp_path):
    folder = tiny_folder(tmp_path / "model", "gpt2")
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    command = "trace", folder, "--prompts", "p.jsonl"
    found = cli(*command, "--edges", "--keep-edges", 25, "-o", "circuit.html", "--json").json
    sizes = [abs(edge["score"]) for edge in found["edges"]]
    assert sizes == sorted(sizes, reverse=True)
    assert found["circuit"]["edges"] == len(sizes) == 25
    assert all((edge["input"] in ("q", "k", "v")) == ("H" in edge["to"]) for edge in found["edges"])
    assert set(found["circuit"]["heads"]) == {edge["to"] for edge in found["edges"] if edge["input"]}
    assert (tmp_path / "circuit.html").read_text().startswith("<!doctype html>")
    assert not any(name in (tmp_path / "circuit.html").read_text() for name in (str(tmp_path), "p.jsonl"))
    assert "its faithfulness is 0.00" in cli(*command, "--keep-edges", 0).out.replace("-0.00", "0.00")
    assert "add --edges" in cli(*command, "-o", "circuit.html").error
    assert "p.jsonl" in cli(*command, "--edges", "-o", "p.jsonl").error


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("t5", {}, "sequence-to-sequence"),
        ("opt", {"do_layer_norm_before": False}, "pre-norm"),
        ("olmo", {}, "not in the family table"),
        ("mixtral", {}, "mixture of experts"),
        ("lfm2", {}, "no attention"),
    ],
)
def test_other_models_are_refused_with_advice_that_works(family, settings, cause):
    model = tiny_model(family, **settings)
    with pytest.raises(ManyheadsError, match=f"{cause}.*Leave out --edges"):
        trace(model, edges=True)
    assert trace(model, ROWS[:1]).heads[0].patch_effect


def test_a_block_that_does_more_than_its_family_declares_is_refused():
    model = tiny_model("llama")
    model.model.layers[0].register_forward_hook(lambda _, __, output: output.flip(-1))
    with pytest.raises(ManyheadsError, match="do more than that"):
        trace(model, edges=True)


@pytest.mark.parametrize(
    ("corrupt", "cause"), [(None, "add a `corrupt` field"), (ROWS[0]["prompt"], "leave the metric as it was")]
)
def test_edges_need_a_corruption_that_matters(corrupt, cause):
    with pytest.raises(ManyheadsError, match=cause):
        trace(tiny_model("gpt2"), [ROWS[0] | {"corrupt": corrupt}], edges=True)


def test_a_patch_of_the_users_holds_in_a_trace_and_is_never_passed_over():
    model = tiny_model("gpt2")
    with manyheads.patch(model, {"L1H1": 0}):
        silenced = trace(model, ROWS[:1])["L1H1"]
        with pytest.raises(ManyheadsError, match="inside mask, patch or capture"):
            trace(model, edges=True)
    assert (silenced.direct_effect, silenced.patch_effect) == (0, 0)
