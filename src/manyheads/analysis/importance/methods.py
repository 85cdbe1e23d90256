"""Every way to rank heads, by its name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from manyheads.analysis.importance.ablation import ablation, solo
from manyheads.analysis.importance.fisher import fisher
from manyheads.analysis.importance.lrp import lrp
from manyheads.analysis.importance.michel import michel
from manyheads.analysis.importance.ov_norm import ov_norm
from manyheads.analysis.outputs import HeadOutputs, head_outputs
from manyheads.analysis.reduction import require_heads
from manyheads.errors import ManyheadsError
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.batch import Batch, Example
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import require_weights

METHODS = ("fisher", "ablation", "solo", "michel", "lrp", "ov-norm")


def require_method(method: str) -> None:
    if method not in METHODS:
        raise ManyheadsError(f"there is no method {method!r}; the methods are {', '.join(METHODS)}")


@dataclass(frozen=True)
class Ranker:
    """One model on one text. The methods share its batches and its mean outputs."""

    hooked: HookedModel
    examples: Sequence[Example]
    seed: int
    to_zero: bool = False  # ablate to zero rather than to the mean

    @cached_property
    def batches(self) -> list[Batch]:
        task = Task(self.hooked)
        with_targets = self.examples if task.unscorable else task.with_targets(self.examples, self.seed)
        return self.hooked.batches(sorted(with_targets, key=len))

    @cached_property
    def outputs(self) -> HeadOutputs:
        return head_outputs(self.hooked, self.batches)

    def require(self, method: str) -> None:
        """Refuse, before any long work, a method that this model cannot be ranked by."""
        require_method(method)
        require_heads(self.hooked)
        if method in ("lrp", "ov-norm"):
            require_weights(self.hooked, method)
        if method != "ov-norm":
            Task(self.hooked).require_scorable(method)

    def scores(self, method: str) -> dict[HeadId, float]:
        self.require(method)
        task = Task(self.hooked)
        if method == "ov-norm":
            return ov_norm(self.hooked)
        if method == "michel":
            return michel(task, self.batches, self.seed)
        if method == "lrp":
            return lrp(task, self.batches)
        means = None if self.to_zero else self.outputs.means
        if method == "fisher":
            return fisher(task, self.batches, means, self.seed)
        return (ablation if method == "ablation" else solo)(task, self.batches, means)
