from contextlib import nullcontext

import pytest
import torch

import manyheads
from manyheads.compute.half_weights import is_narrow, narrow_linear
from manyheads.compute.onednn import OneDnnMatmul
from manyheads.compute.precision import BFloat16Matmul
from manyheads.loading import placement
from manyheads.loading.checkpoint import LoadOptions, load_model
from manyheads.loading.opening import open_model

from support.tiny import FAMILIES, MORE_SETTINGS, tiny_inputs, tiny_model, tiny_tokenizer

READ_ONLY = LoadOptions("cpu", read_only=True)
MODES = [nullcontext, BFloat16Matmul, *([OneDnnMatmul] if torch.backends.mkldnn.is_available() else [])]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(placement, "_FEWEST_NARROW_WEIGHTS", 0)


def saved(folder, family, dtype=torch.bfloat16):
    tiny_model(family).to(dtype).save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_product_is_that_of_the_widened_matrix_and_keeps_no_copy_of_it(mode, dtype):
    torch.manual_seed(0)
    weight, bias = torch.randn(300, 256).to(dtype), torch.randn(300)
    inputs = torch.randn(2, 20, 256, requires_grad=True)
    gradient = torch.randn(2, 20, 300)
    kept = []
    with mode():
        expected = torch.nn.functional.linear(inputs, weight.float(), bias)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: kept.append(each) or each, lambda each: each
        ):
            found = narrow_linear(inputs, weight, bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, gradient) for each in (found, expected)))
    assert all(each.dtype == dtype for each in kept)


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_SETTINGS])
def test_the_outputs_are_those_of_the_float32_model(family, tmp_path, any_size):
    folder = saved(tmp_path, family)
    wide = load_model(folder, LoadOptions("cpu")).model
    narrow = load_model(folder, READ_ONLY).model
    inputs = tiny_inputs(wide)
    assert not is_narrow(wide)
    assert narrow.dtype == torch.float32
    torch.testing.assert_close(narrow(**inputs)[0], wide(**inputs)[0])


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "bert", "t5"])
def test_inspect_and_rank_find_the_same(family, tmp_path, monkeypatch):
    folder = saved(tmp_path, family)

    def findings():
        census = manyheads.inspect(folder, tokens=256, device="cpu")
        ranking = manyheads.rank(folder, tokens=256, method="ablation", device="cpu")
        return census.to_dict(), ranking.to_dict()

    expected = findings()
    monkeypatch.setattr(placement, "_FEWEST_NARROW_WEIGHTS", 0)
    with open_model(folder, None, READ_ONLY) as hooked:
        assert hooked.layers[0].out.narrow.dtype == torch.bfloat16
    assert findings() == expected


def test_the_curve_of_a_large_model_is_the_same(tmp_path, monkeypatch):
    folder = saved(tmp_path, "llama")
    expected = manyheads.rank(folder, tokens=512, curve=True).to_dict()
    monkeypatch.setattr(placement, "_FEWEST_NARROW_WEIGHTS", 0)
    assert manyheads.rank(folder, tokens=512, curve=True).to_dict() == expected


def test_a_named_dtype_and_a_small_model_are_loaded_as_usual(tmp_path, monkeypatch):
    folder = saved(tmp_path, "llama")
    assert not is_narrow(load_model(folder, READ_ONLY).model)
    monkeypatch.setattr(placement, "_FEWEST_NARROW_WEIGHTS", 0)
    assert not is_narrow(load_model(folder, LoadOptions("cpu", "fp32", read_only=True)).model)


def test_a_tensor_that_was_saved_in_float32_is_not_rounded(tmp_path, any_size):
    model = tiny_model("llama").bfloat16()
    model.model.norm.weight.data = torch.full((32,), 1.0001)
    model.save_pretrained(tmp_path)
    loaded = load_model(str(tmp_path), READ_ONLY).model
    assert torch.equal(loaded.model.norm.weight, model.model.norm.weight)
