"""When an analysis may fuse activations and multiply in bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from manyheads.compute.precision import (
    FEWEST_PARAMETERS,
    BFloat16Matmul,
    fuse_activations,
    has_native_bfloat16,
)
from manyheads.models.model import HookedModel


@contextmanager
def fast_products(hooked: HookedModel, dtype: str | torch.dtype) -> Iterator[None]:
    """For averages and estimates, which rounding hardly moves. A `dtype` that the user named is left alone."""
    if dtype != "auto" or hooked.parameter_count() < FEWEST_PARAMETERS or hooked.device.type != "cpu":
        yield
        return
    model = hooked.model
    originals = dict(model.named_modules())
    try:
        fuse_activations(model)
        with BFloat16Matmul() if has_native_bfloat16(hooked.device) else nullcontext():
            yield
    finally:
        for path, module in originals.items():
            if model.get_submodule(path) is not module:
                model.set_submodule(path, module)
