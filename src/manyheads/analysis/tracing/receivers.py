"""The inputs at which path patching ends: heads' queries, keys and values, MLPs, or the logits."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from manyheads.analysis.tracing.task import node_names
from manyheads.errors import ManyheadsError
from manyheads.heads import parse_head, require_known
from manyheads.models.hooks.residual import has_mlp
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel

HeadInput = Literal["q", "k", "v"]
HEAD_INPUTS: tuple[HeadInput, ...] = ("q", "k", "v")

_FORMS = "write a head's input, such as L9H9.q, L9H9.k or L9H9.v, or L9H9 for all three, or MLP9, or logits"


@dataclass(frozen=True)
class Receivers:
    names: list[str]
    heads: dict[tuple[Layer, HeadInput], list[int]]  # indices into the layer's heads
    mlps: list[Layer]

    @property
    def logits(self) -> bool:
        return self.names == ["logits"]

    def follow(self, hooked: HookedModel, layer: Layer) -> bool:
        """Whether any of them comes after the layer's heads."""
        index = hooked.layers.index
        after = any(index(other) > index(layer) for other, _ in self.heads)
        return self.logits or after or any(index(other) >= index(layer) for other in self.mlps)


def find_receivers(hooked: HookedModel, given: str | Iterable[str]) -> Receivers:
    """Read names from a list, or from one string with commas or spaces between them."""
    words = re.findall(r"[^\s,;]+", given) if isinstance(given, str) else list(given)
    mlps = {node_names(layer)[-1].lower(): layer for layer in hooked.layers if has_mlp(layer)}
    names: list[str] = []
    heads = defaultdict(list)
    chosen_mlps = []
    for word in words:
        if str(word).lower() == "logits":
            names.append("logits")
        elif "mlp" in str(word).lower():
            if word.lower() not in mlps:
                raise ManyheadsError(
                    f"--to names {word!r}, and {hooked.name} has no MLP of that name to patch"
                )
            chosen_mlps.append(mlps[word.lower()])
            names.append(node_names(chosen_mlps[-1])[-1])
        else:
            for name, layer, site, index in _head_inputs(hooked, word):
                if name not in names:
                    names.append(name)
                    heads[layer, site].append(index)
    names = list(dict.fromkeys(names))
    if not names:
        raise ManyheadsError(f"--to names no input; {_FORMS}")
    if "logits" in names and len(names) > 1:
        raise ManyheadsError("a patch of the logits' input hides every other; give --to logits alone")
    return Receivers(names, dict(heads), chosen_mlps)


def _head_inputs(hooked: HookedModel, word: str) -> list[tuple[str, Layer, HeadInput, int]]:
    sites = [site for site in HEAD_INPUTS if str(word).lower().endswith(f".{site}")]
    try:
        head = parse_head(word[:-2] if sites else word)
    except ManyheadsError:
        raise ManyheadsError(f"--to cannot read {word!r}; {_FORMS}") from None
    require_known([head], hooked.heads)
    layer = next(layer for layer in hooked.layers if head in layer.heads)
    return [(f"{head}.{site}", layer, site, layer.heads.index(head)) for site in sites or HEAD_INPUTS]
