"""Run the methods of importance on one model and one text."""

from collections.abc import Sequence
from pkgutil import resolve_name

from torch import Tensor

from manyheads.analysis.importance.registry import method_named
from manyheads.analysis.outputs import head_outputs
from manyheads.analysis.reduction import require_heads
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.batch import Example
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import require_weights


def require_rankable(hooked: HookedModel, name: str) -> None:
    """Refuse, before any long work, a method that this model cannot be ranked by."""
    method = method_named(name)
    require_heads(hooked)
    if method.needs_weights:
        require_weights(hooked, name)
    if method.needs_text:
        Task(hooked).require_scorable(name)


class Ranker:
    """What a method is given. The methods share its batches and its mean outputs."""

    def __init__(
        self, hooked: HookedModel, examples: Sequence[Example], seed: int, to_zero: bool = False
    ) -> None:
        self.hooked = hooked
        self.task = Task(hooked)
        self.seed = seed
        self.to_zero = to_zero  # ablate to zero rather than to the mean
        if examples and not self.task.unscorable:
            examples = self.task.with_targets(examples, seed)
        self.batches = hooked.batches(sorted(examples, key=len))
        self._means: dict[Layer, Tensor] | None = None

    def replacements(self) -> dict[Layer, Tensor] | None:
        """What an ablated head's output becomes: its mean, or with None, zero. The first call runs the model."""
        if self._means is None and not self.to_zero:
            self._means = head_outputs(self.hooked, self.batches).means
        return self._means

    def scores(self, name: str) -> dict[HeadId, float]:
        return resolve_name(f"{__package__}.{method_named(name).score}")(self)
