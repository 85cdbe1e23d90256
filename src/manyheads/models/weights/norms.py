"""The norms between a head and whatever reads it, as the linear maps that they are once their divisor is fixed."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from manyheads.models.layers import Layer, blocks_path, text_config
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import row_of, spec_of

Rows = Float[Tensor, "... _width"]


@dataclass(frozen=True)
class Norm:
    """LayerNorm or RMSNorm, whose methods leave its bias out. Without a module it is a constant factor."""

    module: Any = None
    epsilon: float = 0.0
    zero_centred: bool = False  # its weight is the scale's distance from one
    factor: float | Tensor = 1.0  # or one for each channel

    @property
    def centres(self) -> bool:
        return isinstance(self.module, nn.LayerNorm)

    @property
    def bias(self) -> Tensor | None:
        bias = getattr(self.module, "bias", None)
        return None if bias is None else bias.detach().float()

    def scaled(self, rows: Rows) -> Rows:
        if self.module is None or self.module.weight is None:
            return rows if isinstance(self.factor, float) and self.factor == 1 else rows * self.factor
        scale = self.module.weight.detach().float().to(rows.device)
        if len(scale) != rows.shape[-1]:  # a norm across heads, on [heads, d_model, d_head]
            scale = scale.view(-1, 1, rows.shape[-1])
        return rows * (1 + scale if self.zero_centred else scale)

    def centred(self, rows: Rows) -> Rows:
        return rows - rows.mean(-1, keepdim=True) if self.centres else rows

    def passed(self, written: Rows) -> Rows:
        """Vectors that enter the norm, as they leave it."""
        return self.scaled(self.centred(written))

    def folded(self, reading: Rows) -> Rows:
        """Directions that read the norm's output, as directions that read its input."""
        return self.centred(self.scaled(reading))

    def divisor(self, inputs: Rows) -> Float[Tensor, "... 1"]:
        variance = self.centred(inputs.detach().float()).square().mean(-1, keepdim=True)
        return (variance + self.epsilon).sqrt()


@dataclass(frozen=True)
class ReadPoint:
    """Where something reads a residual stream: after `depth` of the stream's own norms, and through `norm`."""

    in_decoder: bool
    depth: int
    norm: Norm


class Streams:
    """A model's residual streams, of which an encoder-decoder has two.

    A pre-norm stream passes one norm, at its end. A post-norm stream passes one after every sublayer, and so does
    all that was written into it.
    """

    def __init__(self, hooked: HookedModel) -> None:
        sides = {layer.in_decoder for layer in hooked.layers}
        self.norms = {side: _stream_norms(hooked, side) for side in sides}

    def depth(self, layer: Layer) -> int:
        """How many norms its stream has passed when the layer writes."""
        return 0 if layer.pre_norm else self.norms[layer.in_decoder].index(_own_norm(layer))

    def query_read_point(self, layer: Layer) -> ReadPoint:
        if layer.pre_norm:
            return ReadPoint(layer.in_decoder, 0, _own_norm(layer))
        return self._after(layer.in_decoder, self.depth(layer))

    def key_read_point(self, layer: Layer) -> ReadPoint:
        """Values read the same place."""
        return self.end(False) if layer.stack == "cross" else self.query_read_point(layer)

    def end(self, in_decoder: bool) -> ReadPoint:
        return self._after(in_decoder, len(self.norms[in_decoder]))

    def carried(self, written: Rows, depth: int, read_point: ReadPoint) -> Rows:
        """What was written at `depth`, as it reaches the read point's own norm."""
        for norm in self.norms[read_point.in_decoder][depth : read_point.depth]:
            written = norm.passed(written)
        return read_point.norm.centred(written)

    def traced_back(self, reading: Rows, read_point: ReadPoint, depth: int) -> Rows:
        """Directions folded at the read point, as directions that read what is written at `depth`."""
        for norm in reversed(self.norms[read_point.in_decoder][depth : read_point.depth]):
            reading = norm.folded(reading)
        return reading

    def _after(self, in_decoder: bool, norms: int) -> ReadPoint:
        return ReadPoint(
            in_decoder, max(norms - 1, 0), self.norms[in_decoder][norms - 1] if norms else Norm()
        )


def norm_of(layer: Layer, module: nn.Module | None) -> Norm:
    """One of the norm modules of the layer's model, read as its family declares."""
    if module is None or isinstance(module, nn.Identity):
        return Norm()
    if isinstance(module, nn.LayerNorm):
        return Norm(module, module.eps)
    family = row_of(layer)
    if family.layer_scale:
        return Norm(factor=module.get_parameter(family.layer_scale).detach().float())
    return Norm(module, getattr(text_config(layer.model), family.rms_epsilon), family.zero_centred_norms)


def output_norm(layer: Layer) -> Norm:
    """The norm between the attention's output and the stream."""
    path = spec_of(layer).out_norm
    return norm_of(layer, layer.block.get_submodule(path)) if path else Norm(factor=layer.residual_scale)


def mlp_output_norm(layer: Layer, block: nn.Module | None = None) -> Norm:
    """The norm between an MLP's output and the stream: in the layer's own block, or in another of its stack."""
    path = spec_of(layer).mlp_out_norm
    return (
        norm_of(layer, (block or layer.block).get_submodule(path))
        if path
        else Norm(factor=layer.residual_scale)
    )


def query_key_norms(layer: Layer) -> tuple[Norm, Norm]:
    """The norms over each head's queries and keys."""
    query, key = layer.traits.qk_norms or (None, None)
    return norm_of(layer, layer.declared(query)), norm_of(layer, layer.declared(key))


def all_norms(hooked: HookedModel) -> list[Norm]:
    """Every LayerNorm, and every module of the class that the family's declared norms have."""
    last = hooked.layers[-1]
    classes = nn.LayerNorm, type(_own_norm(last).module or output_norm(last).module)
    return [norm_of(last, module) for module in hooked.model.modules() if isinstance(module, classes)]


def stack_of(hooked: HookedModel, layer: Layer) -> nn.Module:
    """The module that holds the layer's list of blocks."""
    path = blocks_path(hooked.model, spec_of(layer)) or ""
    return hooked.model.base_model.get_submodule(path.rpartition(".")[0])


def _own_norm(layer: Layer) -> Norm:
    path = spec_of(layer).norm
    return norm_of(layer, layer.block.get_submodule(path) if path else None)


def _stream_norms(hooked: HookedModel, in_decoder: bool) -> list[Norm]:
    layers = [layer for layer in hooked.layers if layer.in_decoder == in_decoder]
    spec = spec_of(layers[0])
    if layers[0].pre_norm:
        # Some OPT checkpoints hold None there.
        modules = [getattr(stack_of(hooked, layers[0]), spec.final_norm)] if spec.final_norm else []
    else:
        modules = [hooked.model.base_model.get_submodule(spec.embedding_norm)] if spec.embedding_norm else []
        # Every post-norm family builds a block's norms in the order in which they run.
        for block in dict.fromkeys(layer.block for layer in layers):
            modules += [module for module in block.modules() if isinstance(module, nn.LayerNorm)]
    return [norm_of(layers[0], module) for module in modules if module is not None]
