"""A second-order estimate, from one backward pass, of the divergence that mean-ablating a head would cause."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from manyheads.analysis.gradients import RecordedPass
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.reduction import by_head
from manyheads.compute.distributed import all_sum, sharded_batches
from manyheads.heads import HeadId
from manyheads.models.batch import Batch
from manyheads.models.layers import Layer

_WINDOW = 4


def fisher(ranker: Ranker, run: Callable[[Batch], RecordedPass] | None = None) -> dict[HeadId, float]:
    """Half the sum of `(gradient · (z - mean z))²`, in nats a prediction, with labels drawn from the model.

    A caller that measures other things in the same forward pass gives its own `run`.
    """
    task = ranker.task
    run = run or partial(RecordedPass, task)
    layers = {
        layer: _SquaredEffects(layer, task.per_token, ranker.to_zero) for layer in task.hooked.live_layers
    }

    def add(recorded: RecordedPass, generator: torch.Generator) -> int:
        sampled = task.distribution.sampled_gradient(recorded.outputs, generator)
        for layer, (z, gradient) in recorded.gradients(sampled).items():
            layers[layer].add(z, gradient, recorded.batch.queries(layer)[1])
        return len(recorded.outputs)

    batches = sharded_batches(ranker.batches, ranker.seed, "Importance")
    predictions = all_sum(sum(add(run(batch), generator) for batch, generator in batches))
    return by_head({layer: squares.total() / (2 * predictions) for layer, squares in layers.items()})


class _SquaredEffects:
    """One layer's sums of squared effects, taken before the mean output is known, which saves a forward pass.

    With `guess` the first batch's mean, an effect is `[gradient · (z - guess), gradient] · [1, guess - mean]`.
    So it is enough to sum the outer product of the first vector with itself.
    """

    def __init__(self, layer: Layer, per_token: bool, to_zero: bool) -> None:
        self._per_token = per_token
        self._to_zero = to_zero
        self._guess = torch.zeros(len(layer.head_ids), layer.d_head)
        self._z_sum = torch.zeros_like(self._guess, dtype=torch.float64)
        self._tokens = 0
        self._products = torch.zeros(
            len(layer.head_ids), layer.d_head + 1, layer.d_head + 1, dtype=torch.float64
        )

    def add(self, z: Tensor, gradient: Tensor, real: Tensor) -> None:
        if not self._to_zero:
            if not self._tokens:
                self._guess = z[real].mean(0).cpu()
            self._z_sum += z[real].sum(0).cpu()
        self._tokens += int(real.sum())
        effects = (gradient * (z - self._guess.to(z))).sum(-1, keepdim=True)
        vectors = torch.cat([effects, gradient], -1)
        # With one prediction an example, all its tokens push the same label, so they add up before squaring.
        vectors = _in_windows(vectors) if self._per_token else vectors.sum(1, keepdim=True)
        rows = vectors.flatten(0, 1).transpose(0, 1)
        self._products += (rows.mT @ rows).cpu()

    def total(self) -> Tensor:
        mean = all_sum(self._z_sum) / all_sum(self._tokens)
        weights = pad(self._guess - mean, (1, 0), value=1)
        return all_sum(torch.einsum("hi,hij,hj->h", weights, self._products, weights)).clamp(min=0)


def _in_windows(effects: Float[Tensor, "batch query heads size"]) -> Float[Tensor, "batch _runs heads size"]:
    """Sums over every run of a few tokens, scaled so that independent effects keep their sum of squares.

    Neighbours push the same predictions, which squaring each token alone would miss. Squaring a whole text's sum
    would miss nothing, but leave one noisy sample a text.
    """
    padded = pad(effects, (0, 0, 0, 0, _WINDOW - 1, _WINDOW - 1))
    return padded.unfold(1, _WINDOW, 1).sum(-1) / _WINDOW**0.5
