"""Distil on a sample of the vocabulary, as in sampled softmax (Jean et al. 2015).

Unembedding is a third of a small model's work, and nearly all of it goes to tokens that are unlikely everywhere in
the batch. The likely tokens are always listed. A few of the others are drawn, and each stands for many.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from manyheads.evaluation.distributions import Outputs, rows_in_cache
from manyheads.models.batch import Batch
from manyheads.models.hooks.replay import replaced_forward
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel

_LISTED_A_POSITION = 10  # of the batch
_FEWEST_LISTED = 4096
_LEAST_LIKELIHOOD = 1e-20


@dataclass(frozen=True)
class Shortlist:
    tokens: Int[Tensor, " listed"]  # in rising order
    # Added to the logits: the logarithm of how many tokens like it each one stands for.
    offsets: Float[Tensor, " listed"]

    @classmethod
    def drawn(cls, likelihoods: Float[Tensor, " vocabulary"], batch: Batch, seed: int) -> "Shortlist":
        """Priority sampling (Duffield et al. 2007), under which a weighted sum over the list is unbiased."""
        likelihoods = likelihoods.clamp(min=_LEAST_LIKELIHOOD)
        # An edited model may copy any token of the text, whatever the intact one thinks of it.
        likelihoods[batch.ids] = torch.inf
        draws = 1 - torch.rand(len(likelihoods), generator=torch.Generator().manual_seed(seed))
        priorities, tokens = (likelihoods / draws).topk(_length(batch) + 1)
        threshold = priorities[-1]
        tokens = tokens[:-1].sort().values
        return cls(tokens, (threshold / likelihoods[tokens]).clamp(min=1).log())

    def columns(self, tokens: list[int]) -> list[int]:
        """Where these tokens of the batch are in the list."""
        return torch.searchsorted(self.tokens, torch.tensor(tokens, dtype=torch.long)).tolist()

    @contextmanager
    def unembedding(self, hooked: HookedModel) -> Iterator[None]:
        """Within this, the model gives logits for the listed tokens alone."""
        layer = hooked.model.get_output_embeddings()

        def forward(stream: Tensor) -> Tensor:
            bias = None if layer.bias is None else layer.bias[self.tokens]
            return nn.functional.linear(stream, layer.weight[self.tokens], bias)

        with replaced_forward(layer, forward):
            yield


def can_shortlist(hooked: HookedModel, batch: Batch) -> bool:
    """Whether a shortlist would save time, on a CPU, where the time matters."""
    if hooked.kind != Kind.CAUSAL:
        return False
    layer = hooked.model.get_output_embeddings()
    plain = type(layer) is nn.Linear and layer.weight.is_cpu and batch.ids.is_cpu
    return plain and 2 * _length(batch) < hooked.vocabulary_size


def token_likelihoods(logits: Outputs) -> Float[Tensor, " vocabulary"]:
    """The root of each token's squared probabilities, summed over predictions. Drawing by it gives the least noise."""
    squares = torch.zeros(logits.shape[1])
    for rows in logits.split(rows_in_cache(logits)):
        squares += rows.softmax(-1).square_().sum(0)
    return squares.sqrt()


def _length(batch: Batch) -> int:
    return max(_FEWEST_LISTED, _LISTED_A_POSITION * batch.ids.numel())
