from dataclasses import replace

import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.edit import budget
from manyheads.edit.fit import fitter
from manyheads.edit.fit.optimizer import RelativeAdam
from manyheads.evaluation import scorer
from manyheads.evaluation.quality import recorded_outputs
from manyheads.models.batch import UNSCORED
from manyheads.models.discovery import find_layers
from manyheads.models.weights.views import read_weights, write_weights

from support.fit import SMALL_FIT
from support.hand_built import hand_built
from support.tiny import FAMILIES, prose, tiny_folder, tiny_model, tiny_tokenizer

SMALL = {"tokens": 768, "context": 32, "fit": SMALL_FIT}


def pruned(family, auto=None, model=None, **keywords):
    model = model or tiny_model(family, auto)
    return manyheads.prune(model, tokenizer=tiny_tokenizer(family), **({"data": prose()} | SMALL | keywords))


def counts(edited):
    return [len(layer.head_ids) for layer in find_layers(edited.model)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_effort_comes_closer_to_the_intact_model(family):
    # On less text, what steps gain in these two random models is lost in the noise.
    text = {"tokens": 1536} if family in ("gpt2", "gpt_bigcode") else {}
    full = pruned(family, remove=0.5, **text)
    none, quick = (pruned(family, remove_heads=full.removed, fit=fit, **text) for fit in ("none", "quick"))
    assert 2 * full.after.heads == full.before.heads
    assert 0 < full.after.divergence < quick.after.divergence
    # Behind Gemma 3's norms the closed form does not help this random model, and so is not kept.
    assert quick.after.divergence <= (1 if family == "gemma3_text" else 0.6) * none.after.divergence


def test_only_a_fit_that_is_asked_to_leaves_out_the_steps_on_the_whole_model(monkeypatch, tmp_path):
    monkeypatch.setattr(fitter, "_LARGE_ON_A_CPU", 0)
    found = {}
    for effort in ("quick", "layers", "full"):
        edited = pruned("llama", remove_heads="L0H0 L1H1", fit=effort, tokens=256, resume=tmp_path / effort)
        found[effort] = edited.after.divergence
        assert (tmp_path / effort / "edit-whole.safetensors").exists() == (effort == "full")
    assert max(found["layers"], found["full"]) < found["quick"]


def test_batches_that_the_layers_skip_are_distilled_toward_the_intact_model(monkeypatch):
    intact = tiny_model("llama")
    matches = []

    def distil(task, parameters, teacher, *_):
        for replay in teacher.fitting:
            batch = replay.batch
            logits = intact(batch.ids, batch.mask.long(), position_ids=batch.positions).logits
            matches.append(
                torch.allclose(recorded_outputs(replay), logits[batch.targets != UNSCORED], atol=1e-3)
            )

    monkeypatch.setattr(fitter, "distil", distil)
    monkeypatch.setattr(fitter, "_FEWEST_RIDGE_BATCHES", 1)
    monkeypatch.setattr(fitter, "_RIDGE_TOKENS_AN_INPUT", 0)
    pruned("llama", remove=0.5)
    assert len(matches) > 2
    assert all(matches)


@pytest.mark.parametrize(
    "auto",
    [
        "Base",
        "ForSequenceClassification",
        "ForTokenClassification",
        "ForQuestionAnswering",
        "ForMultipleChoice",
    ],
)
def test_any_task_head_can_be_pruned_without_labels(auto, tmp_path):
    sentences = [sentence for line in prose() for sentence in line.split(". ")]
    edited = pruned("bert", auto, keep=5, data=sentences)
    sliced = pruned("bert", auto, remove_heads=edited.removed, data=sentences, fit="none")
    edited.save(tmp_path / "out")
    assert edited.after.heads == 5
    assert 0 < edited.after.divergence < 0.15 * sliced.after.divergence
    assert edited.after.accuracy is None
    assert edited.after.cache_bytes_per_token == 0


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_one_of_two_equal_heads_goes_first_and_is_not_missed(family):
    model = tiny_model(family)
    layer = find_layers(model)[1]
    weights = read_weights(layer)
    for name, tensor in vars(weights).items():
        if name[:2] in ("W_", "b_") and name[2] != "O" and tensor is not None and len(tensor) == 4:
            tensor[3] = tensor[2]
    write_weights(layer, weights)
    edited = pruned(family, model=model, keep=7, fit="quick")
    assert edited.removed in (["L1H2"], ["L1H3"])
    assert edited.after.divergence < 1e-6


def test_calibration_protects_copying_and_losing_it_is_reported():
    keywords = {"model": hand_built(), "context": 128, "fit": "quick"}
    kept = pruned("gpt2", keep=2, **keywords)
    assert kept.groups == [[["L0H0"]], [["L1H0"]]]
    assert kept.after.copying == pytest.approx(kept.before.copying, abs=0.01)
    assert kept.before.copying > 0.4
    assert kept.removed_specialists["duplicate_token"] == ["L0H1"]
    assert not kept.warnings

    lost = pruned("gpt2", remove_heads=["L1H0"], **keywords)
    assert lost.removed_specialists["induction"] == ["L1H0"]
    assert "collapsed" in lost.warnings[0]
    assert "copying" in lost.warnings[0]


def test_a_causal_model_calibrates_on_its_own_text():
    quick, none = (pruned("gpt2", remove_heads="L0H0 L1H1", data=None, fit=fit) for fit in ("quick", "none"))
    assert quick.after.divergence < none.after.divergence


@pytest.mark.parametrize("fit", ["none", "quick", "full"])
def test_a_budget_is_kept_and_a_larger_one_removes_more(fit):
    sentences = [sentence for line in prose() for sentence in line.split(". ")]
    tight, loose = (
        pruned("bert", "ForTokenClassification", max_drop=drop, fit=fit, data=sentences)
        for drop in (0.01, "30%")
    )
    # The report has other text than the choice had, so it may come out a little on either side.
    assert tight.after.agreement >= 0.97
    assert loose.after.agreement >= 0.6
    assert len(tight.removed) < len(loose.removed)


@pytest.mark.parametrize("data", [prose(), None])
def test_a_budget_is_judged_on_other_text_than_the_report(monkeypatch, data):
    seen = {}

    def spy_on(module):
        record = module.record_passes

        def recording(task, examples):
            seen[module] = {tuple(example.ids) for example in examples}
            return record(task, examples)

        monkeypatch.setattr(module, "record_passes", recording)

    spy_on(budget)
    spy_on(scorer)
    pruned("gpt2", max_drop="1%", fit="none", data=data, tokens=128)
    assert seen[budget]
    assert not seen[budget] & seen[scorer]


def test_a_budget_counts_perplexity_in_a_language_model_and_accuracy_given_labels():
    edited = pruned("gpt2", model=hand_built(), max_drop="1%", fit="quick", context=128)
    assert edited.after.perplexity <= 1.01 * edited.before.perplexity
    assert len(edited.removed) >= 6
    rows = [{"text": line[start:], "label": start % 2} for line in prose() for start in range(3)]
    edited = pruned("bert", "ForSequenceClassification", max_drop="5%", fit="quick", data=rows)
    assert edited.after.accuracy >= edited.before.accuracy - 0.05


def test_a_budget_that_perplexity_allows_stops_before_an_ability_collapses(monkeypatch):
    monkeypatch.setattr(budget, "_drop", lambda *_: 0.0)
    edited = pruned("gpt2", model=hand_built(), max_drop="1%", fit="quick", context=128)
    assert edited.groups == [[["L0H0"]], [["L1H0"]]]
    assert any("collapse in" in note for note in edited.notes)


def test_a_budget_that_nothing_fits_leaves_a_stock_model():
    model = tiny_model("gpt_neox")
    edited = pruned("gpt_neox", "ForTokenClassification", max_drop=1e-9, fit="quick")
    assert (edited.removed, edited.format, edited.after.divergence) == ([], "stock", 0)
    assert type(edited.model.base_model) is type(model.base_model)


@pytest.mark.parametrize(
    ("family", "overrides", "keywords", "heads", "form"),
    [
        ("llama", {}, {"remove": "50%"}, 2, "stock"),
        (
            "llama",
            {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3},
            {"remove": "25%"},
            6,
            "stock",
        ),
        ("qwen2", {}, {"keep": 2}, 1, "stock"),
        ("t5", {}, {"remove": "25%"}, 3, "stock"),
        ("gpt2", {}, {"remove": "25%"}, 3, "bundled"),
    ],
)
def test_uniform_gives_every_layer_one_shape(family, overrides, keywords, heads, form):
    edited = pruned(family, model=tiny_model(family, **overrides), uniform=True, fit="quick", **keywords)
    assert (set(counts(edited)), edited.format) == ({heads}, form)


@pytest.mark.parametrize(
    ("family", "arguments", "cause"),
    [
        ("llama", [], "exactly one of"),
        ("llama", ["--remove", "25%", "--keep", "3"], "exactly one of"),
        ("llama", ["--remove", "100%"], "--remove"),
        ("llama", ["--remove", "1%"], "rounds to 0"),
        ("llama", ["--keep", "8"], "6 and 7"),
        ("llama", ["--keep", "6", "--uniform"], "2 and 4"),
        ("llama", ["--remove-heads", "L9H9"], "no head L9H9"),
        ("llama", ["--remove-heads", "0.0 0.1 0.2 0.3", "--remove-heads", "1.0,1.1,1.2,1.3"], "every head"),
        ("llama", ["--remove", "25%", "--fit", "hard"], "--fit"),
        ("bert", ["--remove", "25%"], "--data"),
        ("t5", ["--remove-heads", "enc.L0H0"], "--data"),
        ("cohere", ["--remove", "25%"], "family table"),
    ],
)
def test_an_impossible_request_is_refused_with_nothing_written(cli, tmp_path, family, arguments, cause):
    tiny_folder(tmp_path / "model", family)
    assert cause in cli("prune", "model", "-o", "out", *arguments).error
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_budget_needs_a_measure():
    with pytest.raises(ManyheadsError, match="use --remove or --keep"):
        pruned("bert", "Base", max_drop="1%")


def test_the_users_model_survives_an_interruption_even_in_place(monkeypatch):
    model = tiny_model("gpt2")
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    monkeypatch.setattr(RelativeAdam, "advance", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        pruned("gpt2", model=model, remove=0.5, inplace=True)
    torch.testing.assert_close(model.state_dict(), stored, atol=0, rtol=0)


def test_learned_gates_keep_exactly_the_heads_that_do_something():
    model = tiny_model("gpt2")
    for block, useful in zip(model.transformer.h, (1, 3), strict=True):
        scale = torch.full((4, 1, 1), 0.02).index_fill(0, torch.tensor(useful), 2)
        block.attn.c_proj.weight.data.view(4, 8, 32).mul_(scale)
    assert pruned(
        "gpt2", model=model, keep=2, method="gates", fit=replace(SMALL_FIT, effort="none")
    ).groups == [[["L0H1"]], [["L1H3"]]]


def test_the_curve_starts_at_the_intact_model_and_is_plotted(cli, tmp_path):
    hand_built().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    curve = cli("rank", "model", "--curve", "--tokens", 768, "--json").json["curve"]
    assert [(point["removed"], point["share"]) for point in curve] == [
        (count, count / 8) for count in range(8)
    ]
    assert curve[0]["pruned"]["divergence"] == 0
    # Two heads make this model, so six can go and the seventh cannot.
    for line in ("masked", "pruned"):
        assert curve[6][line]["copying"] == pytest.approx(curve[0][line]["copying"], abs=0.01)
        assert curve[7][line]["copying"] < 0.1
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_family_that_cannot_be_pruned_gets_the_masked_curve_alone(cli, tmp_path):
    tiny_folder(tmp_path / "model", "olmo2")
    assert "On held-out text, masked" in cli("rank", "model", "--curve", "--tokens", 256).out


def test_a_fit_that_cannot_be_held_in_memory_is_refused():
    with pytest.raises(
        ManyheadsError, match=r"fitting on 1,000,000,000,000 tokens needs about .* of the --tokens"
    ):
        pruned("gpt2", remove=0.5, data=None, tokens=10**12)
