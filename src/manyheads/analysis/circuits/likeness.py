"""How alike the heads of a layer are."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.circuits.wiring import Likeness
from manyheads.analysis.reduction import PatternView
from manyheads.analysis.statistics import separator_ids, sink_keys
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.layers import Layer

Products = Float[Tensor, "_heads _heads"]  # layers may differ in their number of heads


class PatternProducts:
    """Inner products of patterns. Sinks are left out, since attention to them would make most heads look alike."""

    def __init__(self, tokenizing: Tokenizing) -> None:
        self.separators = separator_ids(tokenizing)
        self.totals: dict[Layer, Products] = {}

    def add(self, view: PatternView) -> None:
        counted = view.real[:, :, None] & ~sink_keys(view, self.separators)
        rows = (view.pattern * counted[:, None]).flatten(2)
        self.totals[view.layer] = self.totals.get(view.layer, 0) + (rows @ rows.mT).sum(0).cpu().double()


def likeness(patterns: Mapping[Layer, Products], outputs: Mapping[Layer, Products]) -> dict[str, Likeness]:
    return {
        layer.name: Likeness(layer.heads, _cosines(patterns[layer]), _cosines(outputs[layer]))
        for layer in outputs
    }


def _cosines(products: Products) -> list[list[float]]:
    lengths = products.diagonal().clamp(min=0).sqrt()
    cosines = torch.nan_to_num(products / lengths / lengths[:, None], 0, 0, 0).clamp(-1, 1)
    return cosines.fill_diagonal_(1).tolist()
