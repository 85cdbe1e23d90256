"""Ridge regression from streamed rows, with its strength chosen on other rows. It knows no model."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

# As shares of each input's own second moment.
_STRENGTHS = (1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 10.0)


@dataclass
class Regression:
    """The moments of weighted rows, for predicting `errors` from `inputs`."""

    gram: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    cross: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    def add(self, inputs: Float[Tensor, "rows inputs"], errors: Float[Tensor, "rows outputs"]) -> None:
        self.gram = self.gram + (inputs.T @ inputs).cpu()
        self.cross = self.cross + (inputs.T @ errors).cpu()


def correction(fitting: Regression, checking: Regression) -> Float[Tensor, "inputs outputs"]:
    """The map that best predicts the errors of `checking`; zero if no strength beats doing nothing."""
    gram = fitting.gram.double()
    scale = (gram.diagonal() + 1e-6 * gram.diagonal().mean() + 1e-30).rsqrt()
    spectrum, basis = torch.linalg.eigh(gram * scale[:, None] * scale[None, :])
    basis = basis * scale[:, None]
    projected = basis.T @ fitting.cross.double()
    # In this basis every strength is one rescaling, and its gain on the other rows one small sum.
    agreement = (projected * (basis.T @ checking.cross.double())).sum(1)
    overlap = (basis.T @ checking.gram.double() @ basis) * (projected @ projected.T)
    shrinkages = [
        torch.zeros_like(spectrum),
        *(1 / (spectrum.clamp(min=0) + strength) for strength in _STRENGTHS),
    ]
    best = max(shrinkages, key=lambda shrink: float(2 * shrink @ agreement - shrink @ overlap @ shrink))
    return (basis @ (projected * best[:, None])).float()
