"""How to read a model's outputs, given as one row a prediction."""

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.models.generation import draw_from

Outputs = Float[Tensor, "predictions classes"]

_CACHED_LOGITS = 2**18


def rows_in_cache(outputs: Outputs) -> int:
    """How many rows to work on at once, so that they stay in a CPU's cache."""
    return max(1, _CACHED_LOGITS // outputs.shape[1] if outputs.is_cpu else len(outputs))


class Categorical:
    """Each row holds logits."""

    temperature = 1  # of the softmax, when an edit is fitted

    def divergence(self, reference: Outputs, outputs: Outputs) -> Float[Tensor, " predictions"]:
        """KL divergence from `reference`, in nats. A few rows at a time, since a long text's logits are large."""
        rows = rows_in_cache(outputs)
        parts = []
        for expected, found in zip(reference.split(rows), outputs.split(rows), strict=True):
            expected = expected.log_softmax(-1)
            parts.append((expected.exp() * (expected - found.log_softmax(-1))).sum(-1))
        return torch.cat(parts)

    def sampled_gradient(self, outputs: Outputs, generator: torch.Generator) -> Outputs:
        """The loss's gradient at the outputs, for labels drawn from the outputs themselves."""
        probabilities = outputs.softmax(-1)
        labels = draw_from(probabilities, torch.rand(len(outputs), generator=generator))
        return probabilities.scatter_add_(1, labels, -torch.ones_like(probabilities[:, :1]))

    def divergence_gradient(self, reference: Outputs, outputs: Outputs) -> Outputs:
        """Written over `reference`, a few rows at a time, since logits are a fit's largest tensors."""
        rows = rows_in_cache(outputs)
        for expected, found in zip(reference.split(rows), outputs.split(rows), strict=True):
            probabilities = (found / self.temperature).softmax(-1)
            torch.sub(probabilities, (expected / self.temperature).softmax(-1), out=expected)
        return reference


class FewClasses(Categorical):
    """Logits over so few classes that a confident model would hardly ever draw an informative label."""

    temperature = 3  # so that a confident answer still teaches something (Hinton et al. 2015)

    def sampled_gradient(self, outputs: Outputs, generator: torch.Generator) -> Outputs:
        """A draw with the covariance of a sampled label's gradient, `diag(p) - p pᵀ`, and less noise."""
        probabilities = outputs.softmax(-1)
        noise = probabilities.sqrt() * _random_signs(outputs, generator)
        return noise - probabilities * noise.sum(-1, keepdim=True)


class Gaussian:
    """Each row is the mean of a Gaussian of unit variance."""

    temperature = 1

    def divergence(self, reference: Outputs, outputs: Outputs) -> Float[Tensor, " predictions"]:
        return (reference - outputs).square().sum(-1) / 2

    def sampled_gradient(self, outputs: Outputs, generator: torch.Generator) -> Outputs:
        return _random_signs(outputs, generator)

    def divergence_gradient(self, reference: Outputs, outputs: Outputs) -> Outputs:
        return outputs - reference


def _random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return (torch.randint(2, like.shape, generator=generator) * 2 - 1).to(like)
