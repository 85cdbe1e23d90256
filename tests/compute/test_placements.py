"""Every verb gives the CPU's answer wherever the model lies. Without a GPU only Accelerate's hooks are tried."""

import math

import pytest
import torch
from accelerate import dispatch_model

import manyheads
from manyheads.compute import devices as spreading
from manyheads.compute.devices import should_spread
from manyheads.models.discovery import find_layers

from support.tiny import ENCODERS, FAMILIES, prose, tiny_folder, tiny_inputs, tiny_model, tiny_tokenizer

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PROMPTS = [{"prompt": "It was in the", "answer": " a", "wrong": " the", "corrupt": "It was of the"}]
PLACED = [
    *((family, "hooked") for family in ("llama", "t5")),
    *(pytest.param(family, "cuda", marks=gpu) for family in FAMILIES),
    *(pytest.param(family, "split", marks=gpu) for family in ("gpt2", "llama", "gemma3_text", "bert", "t5")),
]


@pytest.fixture(autouse=True)
def hooks_count_as_spread(monkeypatch):
    """So that an edit's working copy gets Accelerate's hooks, as it would over several GPUs."""
    monkeypatch.setattr(spreading, "is_spread", lambda model: True)


def placed(family, placement):
    """When split, the last block computes on the CPU, which stands in for a second GPU."""
    model = tiny_model(family)
    if placement == "cuda":
        return model.cuda()
    last = find_layers(model)[-1].block
    path = next(name for name, module in model.named_modules() if module is last)
    device_map = {}

    def assign(prefix, module):
        device_map.update(
            {prefix + name: 0 for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)}
        )
        for name, child in module.named_children():
            if path.startswith(f"{prefix}{name}."):
                assign(f"{prefix}{name}.", child)
            else:
                device_map[prefix + name] = 0

    assign("", model)
    device_map = device_map | {path: "cpu"} if placement == "split" else dict.fromkeys(device_map, "cpu")
    return dispatch_model(model, device_map, main_device="cpu", force_hooks=True)


def text(family):
    return {"tokenizer": tiny_tokenizer(family), "data": prose(), "tokens": 512, "context": 32}


def logits(model):
    inputs = {name: tensor.to(model.device) for name, tensor in tiny_inputs(model).items()}
    return model(**inputs).logits.cpu()


@pytest.mark.parametrize(("family", "placement"), PLACED)
def test_measurements_equal_the_cpus(family, placement):
    def measure(model):
        census = manyheads.inspect(model, rank=["ablation", "michel", "lrp"], **text(family))
        numbers = [
            (head.scores["previous_token"], head.importance)
            for head in census.heads
            if "previous_token" in head.scores
        ]
        if family not in (*ENCODERS, "t5", "bart"):
            traced = manyheads.trace(model, tokenizer=tiny_tokenizer(family), prompts=PROMPTS)
            numbers += [(head.direct_effect, head.patch_effect) for head in traced.heads]
        return torch.tensor(numbers)

    torch.testing.assert_close(
        measure(placed(family, placement)), measure(tiny_model(family)), atol=1e-3, rtol=0.02
    )


@pytest.mark.parametrize(("family", "placement"), PLACED)
def test_edits_equal_the_cpus_stay_where_they_were_and_reload(family, placement, tmp_path):
    def edit(model):
        edited = manyheads.prune(model, remove=0.25, inplace=True, resume=tmp_path / "work", **text(family))
        return edited if family in ENCODERS else manyheads.share(edited.model, kv_heads=1, **text(family))

    model = placed(family, placement)
    devices = {name: parameter.device for name, parameter in model.named_parameters()}
    expected, found = edit(tiny_model(family)), edit(model)
    assert found.groups == expected.groups
    assert found.after.divergence == pytest.approx(expected.after.divergence, rel=0.1)
    assert {name: parameter.device for name, parameter in found.model.named_parameters()} == devices
    found.save(tmp_path / "out")
    reloaded = manyheads.load(tmp_path / "out", device="cpu")
    torch.testing.assert_close(logits(reloaded), logits(found.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "placement"), [each for each in PLACED if "llama" in str(each)])
def test_the_other_verbs_run_there(family, placement):
    model = placed(family, placement)
    small = manyheads.prune(model, keep=5, method="gates", fit="none", **text(family)).model
    healed = manyheads.heal(small, teacher=model, steps=8, weights="all", **text(family))
    assert healed.after.divergence < healed.before.divergence
    compared = manyheads.compare(model, healed, **text(family)).to_dict()["models"]
    assert compared[1]["decode_tokens_per_second"] > 0
    assert manyheads.rank(model, curve=True, **text(family)).curve[0].pruned.divergence == 0


@pytest.mark.parametrize(("family", "placement"), [each for each in PLACED if "llama" in str(each)])
def test_windows_are_chosen_and_run_there(family, placement, tmp_path):
    given = text(family) | {"tokens": 128, "context": 64, "cache": 0.7}
    expected, found = (
        manyheads.window(each, **given) for each in (tiny_model(family), placed(family, placement))
    )
    assert found.after.divergence == pytest.approx(expected.after.divergence, rel=0.2)
    found.save(tmp_path / "out")
    reloaded = manyheads.load(tmp_path / "out", device="cpu")
    torch.testing.assert_close(logits(reloaded), logits(found.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_fitting_in_half_precision_does_about_as_well(dtype, tmp_path):
    folder = tiny_folder(tmp_path / "model", "llama")
    exact, half = (
        manyheads.share(folder, kv_heads=1, dtype=each, **text("llama")).after.divergence
        for each in ("fp32", dtype)
    )
    assert math.isfinite(half)
    assert half == pytest.approx(exact, rel=0.1)


def test_a_model_is_spread_when_it_would_crowd_one_device_and_fits_on_all():
    assert not should_spread(30, [80, 80])
    assert should_spread(60, [80, 80])
    assert should_spread(150, [80, 80])
    assert not should_spread(170, [80, 80])
    assert not should_spread(60, [80])
