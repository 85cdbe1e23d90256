"""The squared first-order effects of ablating each head, summed over runs of tokens."""

from math import exp, sqrt

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from manyheads.analysis.gradients import LARGEST_EFFECT, believable_share
from manyheads.compute.distributed import all_sum
from manyheads.evaluation.distributions import Categorical
from manyheads.evaluation.task import Task
from manyheads.models.layers import Layer

_SHORT_RUN = 4  # tokens
_LONG_RUN = 64  # or a third of a passage, if that is more
_STANDARD_ERRORS = 1.5
# A causal stack's first token is its sink. Its output is far from the mean, so a gradient holds for less of the way.
_LARGEST_FIRST_EFFECT = 1.0
_SINK_TOKENS = 2  # the first token becomes a sink, and sometimes the second


class SquaredEffects:
    """One layer's sums of squared effects, taken before the mean output is known, which saves a forward pass.

    With `guess` the first batch's mean, an effect is `[gradient · (z - guess), gradient] · [1, guess - mean]`.
    So it is enough to sum the outer product of the first vector with itself.
    """

    def __init__(self, task: Task, layer: Layer, to_zero: bool) -> None:
        heads = len(layer.head_ids)
        self._task = task
        self._layer = layer
        self._to_zero = to_zero
        self._guess = torch.zeros(heads, layer.d_head)
        self._z_sum = torch.zeros_like(self._guess, dtype=torch.float64)
        self._tokens = 0
        # Over short runs of tokens, and over long ones.
        self._products = torch.zeros(2, heads, layer.d_head + 1, layer.d_head + 1, dtype=torch.float64)
        self._long_runs = 0.0  # how many would fit in the text side by side
        self.at_openings = torch.zeros(heads, dtype=torch.float64)  # the squared effects at the sink's tokens

    def add(self, z: Tensor, gradient: Tensor, real: Bool[Tensor, "batch query"]) -> None:
        batch_mean = torch.zeros_like(z[0, 0]) if self._to_zero else z[real].mean(0)
        if not self._tokens:
            self._guess = batch_mean.cpu()
        self._tokens += int(real.sum())
        self._z_sum += batch_mean.cpu().double() * int(real.sum())

        # A Gaussian's divergence is quadratic at any size, and its effects are not in nats.
        if isinstance(self._task.distribution, Categorical):
            gradient = gradient * believable_share(z, gradient, batch_mean, self._limits(z))[..., None]
        opening = (gradient[:, :_SINK_TOKENS] * (z[:, :_SINK_TOKENS] - batch_mean)).sum(-1)
        self.at_openings += opening.square().sum((0, 1)).cpu()

        effects = (gradient * (z - self._guess.to(z))).sum(-1, keepdim=True)
        vectors = torch.cat([effects, gradient], -1)
        long_run = max(_LONG_RUN, z.shape[1] // 3)
        self._long_runs += (real.sum(1) / long_run).clamp(min=1).sum().item()
        for products, run in zip(self._products, (_SHORT_RUN, long_run), strict=True):
            # With one prediction an example, all its tokens push the same label, so they add up before squaring.
            sums = _in_runs(vectors, run) if self._task.per_token else vectors.sum(1, keepdim=True)
            rows = sums.flatten(0, 1).transpose(0, 1)
            products += (rows.mT @ rows).cpu()

    def replacement(self) -> Tensor:
        """What an ablated head's output becomes."""
        return all_sum(self._z_sum) / all_sum(self._tokens)

    def total(self) -> Tensor:
        """The sum over short runs, as far as that over long runs bears it out.

        Tokens push the same later predictions. Neighbours' effects add up, and those of a head that tracks the
        position cancel over dozens of tokens. Only long runs show that, but a text holds few, so their sum is noisy.
        """
        weights = pad(self._guess - self.replacement(), (1, 0), value=1)
        short, long = all_sum(torch.einsum("hi,rhij,hj->rh", weights, self._products, weights)).clamp(min=0)
        # Overlapping runs give three degrees of freedom for each that fits side by side (Bartlett's estimator).
        margin = exp(_STANDARD_ERRORS * sqrt(2 / (3 * all_sum(self._long_runs))))
        return short.clamp(long / margin, long * margin)

    def _limits(self, z: Tensor) -> Tensor:
        limits = z.new_full((z.shape[1], 1), LARGEST_EFFECT)
        if self._layer.causal:
            limits[0] = _LARGEST_FIRST_EFFECT
        return limits


def _in_runs(
    effects: Float[Tensor, "batch query heads size"], length: int
) -> Float[Tensor, "batch _runs heads size"]:
    """Sums over every run of so many tokens, scaled so that independent effects keep their sum of squares."""
    so_far = pad(effects, (0, 0, 0, 0, length, length - 1)).cumsum(1)
    return (so_far[:, length:] - so_far[:, :-length]) / sqrt(length)
