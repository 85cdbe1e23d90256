"""When an analysis may multiply in bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from manyheads.models.model import HookedModel
from manyheads.runtime.precision import BFloat16Matmul, fuse_activations, has_native_bfloat16

_FEWEST_PARAMETERS = 30_000_000  # a smaller model is fast enough as it is


@contextmanager
def fast_products(hooked: HookedModel, dtype: str | torch.dtype) -> Iterator[None]:
    """For averages and estimates, which rounding hardly moves. A `dtype` that the user named is left alone."""
    large = hooked.parameter_count() >= _FEWEST_PARAMETERS
    if dtype != "auto" or not large or not has_native_bfloat16(hooked.device):
        yield
        return
    model = hooked.model
    originals = dict(model.named_modules())
    try:
        fuse_activations(model)
        with BFloat16Matmul():
            yield
    finally:
        for path, module in originals.items():
            if model.get_submodule(path) is not module:
                model.set_submodule(path, module)
