"""A toolkit for the attention heads of transformer models.

The names in `__all__` and in `manyheads.nn` are public. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from manyheads.errors import ManyheadsError

if TYPE_CHECKING:
    from manyheads.api.calc import Calculation, calc
    from manyheads.api.capture import capture
    from manyheads.api.circuits import Circuits, circuits
    from manyheads.api.compare import Comparison, compare
    from manyheads.api.edited import Edited
    from manyheads.api.examples import Examples, examples
    from manyheads.api.explain import Explanation, explain
    from manyheads.api.export import Exported, export
    from manyheads.api.heal import heal
    from manyheads.api.inspect import Census, inspect
    from manyheads.api.load import load
    from manyheads.api.marks import marks
    from manyheads.api.mask import mask
    from manyheads.api.patch import patch
    from manyheads.api.prune import prune
    from manyheads.api.rank import Ranking, rank
    from manyheads.api.share import share
    from manyheads.api.trace import Trace, trace
    from manyheads.api.train import Training, train
    from manyheads.api.weights import weights
    from manyheads.api.window import window
    from manyheads.training.callback import RoleCallback

# Each is imported on first use, so that `import manyheads` does not wait for torch.
_HOMES = {
    "Calculation": "api.calc",
    "Census": "api.inspect",
    "Circuits": "api.circuits",
    "Comparison": "api.compare",
    "Edited": "api.edited",
    "Examples": "api.examples",
    "Explanation": "api.explain",
    "Exported": "api.export",
    "Ranking": "api.rank",
    "RoleCallback": "training.callback",
    "Trace": "api.trace",
    "Training": "api.train",
    "calc": "api.calc",
    "capture": "api.capture",
    "circuits": "api.circuits",
    "compare": "api.compare",
    "examples": "api.examples",
    "explain": "api.explain",
    "export": "api.export",
    "heal": "api.heal",
    "inspect": "api.inspect",
    "load": "api.load",
    "marks": "api.marks",
    "mask": "api.mask",
    "patch": "api.patch",
    "prune": "api.prune",
    "rank": "api.rank",
    "share": "api.share",
    "trace": "api.trace",
    "train": "api.train",
    "weights": "api.weights",
    "window": "api.window",
}

__all__ = [
    "Calculation",
    "Census",
    "Circuits",
    "Comparison",
    "Edited",
    "Examples",
    "Explanation",
    "Exported",
    "ManyheadsError",
    "Ranking",
    "RoleCallback",
    "Trace",
    "Training",
    "calc",
    "capture",
    "circuits",
    "compare",
    "examples",
    "explain",
    "export",
    "heal",
    "inspect",
    "load",
    "marks",
    "mask",
    "patch",
    "prune",
    "rank",
    "share",
    "trace",
    "train",
    "weights",
    "window",
]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("manyheads.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'manyheads' has no attribute {name!r}")
    return getattr(import_module(f"manyheads.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "nn"]
