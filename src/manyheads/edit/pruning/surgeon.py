"""Optimal Brain Surgeon by blocks (Hassibi and Stork 1993; by heads, Kurtic et al. 2023).

It sees when the remaining heads can stand in for one. This is linear algebra alone: it knows no model.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

_DAMPING = 0.01


class Surgeon:
    """Removes one layer's heads, and knows what each further removal would cost once the others make up for it."""

    def __init__(
        self,
        outputs: Float[Tensor, "padded padded"],
        gradients: Float[Tensor, "width width"],
        d_head: int,
        *,
        bias: bool,
        repaired: bool,
    ) -> None:
        """`outputs` ends with the moments of a constant 1, which a bias can use. Without `repaired`, the costs
        are those of slicing alone."""
        outputs = outputs.double()
        moments, mean = outputs[:-1, :-1], outputs[-1, :-1]
        if bias and repaired:
            moments = moments - mean[:, None] * mean[None, :]
        self.removed: list[int] = []
        self.spent = 0.0  # what those removals cost together
        self._d_head = d_head
        self._repaired = repaired
        self._moments = moments
        self._sensitivity = gradients.double().clone()
        diagonal = moments.diagonal()
        damping = _DAMPING * diagonal + 1e-6 * diagonal.mean() + 1e-30
        self._inverse = torch.linalg.inv(moments + damping.diag())

    def cost(self, indices: Sequence[int]) -> float:
        """The divergence, in nats a prediction, that removing these heads is expected to add."""
        rows = self._rows(indices)
        sensitivity = self._sensitivity[rows][:, rows]
        if not self._repaired:
            return (self._moments[rows][:, rows] * sensitivity).sum().item() / 2
        return torch.linalg.solve(self._inverse[rows][:, rows], sensitivity).trace().item() / 2

    def remove(self, indices: Sequence[int]) -> None:
        self.removed += indices
        self.spent += self.cost(indices)
        if not self._repaired:
            return
        rows = self._rows(indices)
        # The other heads' output weights take on `shift` times the removed heads'.
        shift = -torch.linalg.solve(self._inverse[rows][:, rows], self._inverse[rows]).T
        self._inverse = self._inverse + shift @ self._inverse[rows]
        self._sensitivity += shift @ self._sensitivity[rows]
        self._sensitivity += self._sensitivity[:, rows] @ shift.T

    def _rows(self, indices: Sequence[int]) -> Tensor:
        return (torch.tensor(indices)[:, None] * self._d_head + torch.arange(self._d_head)).flatten()
