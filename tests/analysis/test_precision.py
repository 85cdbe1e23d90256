import pytest
import torch

from manyheads.analysis.precision import fast_products
from manyheads.compute.precision import has_native_bfloat16

from support.tiny import tiny_hooked


@pytest.mark.skipif(not has_native_bfloat16(torch.device("cpu")), reason="this CPU keeps to float32")
def test_fast_products_stay_close_yield_to_a_named_dtype_and_leave_the_model_as_it_was():
    ids = torch.arange(64)[None]
    with tiny_hooked("gpt2", vocab_size=120_000, hidden_size=256) as hooked:
        body, modules = hooked.model.transformer, list(hooked.model.modules())
        exact = body(ids)[0]
        with fast_products(hooked, "fp32"):
            assert torch.equal(body(ids)[0], exact)
        with pytest.raises(KeyboardInterrupt), fast_products(hooked, "auto"):
            rounded = body(ids)[0]
            raise KeyboardInterrupt
        assert list(hooked.model.modules()) == modules
    assert 0 < (rounded - exact).norm() < 0.05 * exact.norm()
