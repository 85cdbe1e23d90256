"""A toolkit for the attention heads of transformer models.

The names in `__all__` and in `manyheads.nn` are public. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from manyheads.errors import ManyheadsError

if TYPE_CHECKING:
    from manyheads.api.census import Census
    from manyheads.api.inspect import inspect
    from manyheads.api.load import load
    from manyheads.api.mask import mask

# Each is imported on first use, so that `import manyheads` does not wait for torch.
_HOMES = {
    "Census": "api.census",
    "inspect": "api.inspect",
    "load": "api.load",
    "mask": "api.mask",
}

__all__ = ["Census", "ManyheadsError", "inspect", "load", "mask"]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("manyheads.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'manyheads' has no attribute {name!r}")
    return getattr(import_module(f"manyheads.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "nn"]
