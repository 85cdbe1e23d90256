"""One call of an attention layer, caught so that it can be made again with other weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.models.hooks.residual import watching_residual
from manyheads.models.layers import Layer
from manyheads.models.weights.views import spec_of


@dataclass
class AttentionCall:
    """Tensors are [batch, query, width]."""

    layer: Layer
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    stream: Tensor = field(default_factory=torch.Tensor)  # before the layer, at the scale of `output`
    z: Tensor = field(default_factory=torch.Tensor)
    output: Tensor = field(default_factory=torch.Tensor)

    @property
    def inputs(self) -> Tensor:
        """What the queries are made from."""
        return self.arguments[0] if self.arguments else self.keywords["hidden_states"]

    @property
    def source(self) -> Tensor:
        """What the keys and values are made from."""
        source = self.keywords.get("key_value_states")
        return self.inputs if source is None else source

    def repeat(self) -> Tensor:
        """Run the layer again on the same inputs, which renews `z` and `output`."""
        with _noting_projection(self):
            result = self.layer.attention(*self.arguments, **self.keywords)[0]
            spec = spec_of(self.layer)
            return result if spec.out.startswith(f"{spec.attention}.") else self.layer.out(result)


@contextmanager
def catching(layer: Layer) -> Iterator[AttentionCall]:
    call = AttentionCall(layer)

    def note_arguments(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        call.arguments, call.keywords = arguments, keywords

    def note_stream(_: Layer, stream: Tensor) -> None:
        call.stream = stream if layer.residual_scale == 1 else stream / layer.residual_scale

    with (
        layer.attention.register_forward_pre_hook(note_arguments, with_kwargs=True),
        watching_residual([layer], note_stream),
        _noting_projection(call),
    ):
        yield call


def _noting_projection(call: AttentionCall) -> Any:
    def note(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        call.z, call.output = arguments[0].detach(), output.detach()

    return call.layer.out.register_forward_hook(note)
