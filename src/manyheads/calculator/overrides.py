"""A model's shape from numbers, or a config's shape with some numbers changed."""

from dataclasses import dataclass, replace
from math import gcd

from manyheads.calculator.configs.fields import MAX_LAYERS
from manyheads.calculator.costs import count_alike
from manyheads.calculator.designs import with_kv_heads
from manyheads.calculator.layers import AttentionLayer, ModelShape
from manyheads.calculator.widths import head_width, nearest_divisors
from manyheads.errors import ManyheadsError
from manyheads.units import parse_count


@dataclass(frozen=True)
class ShapeOverrides:
    d_model: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    d_head: int | None = None
    layers: int | None = None

    @classmethod
    def parse(cls, **given: int | str | None) -> "ShapeOverrides":
        numbers = cls(
            **{name: parse_count(value, name) for name, value in given.items() if value is not None}
        )
        if (numbers.layers or 0) > MAX_LAYERS:
            raise ManyheadsError(
                f"layers is over the limit of {MAX_LAYERS:,}; calculate for fewer and multiply"
            )
        return numbers

    def build(self) -> ModelShape:
        if self.d_model is None or self.heads is None:
            raise ManyheadsError("give a model or a config.json, or both --d-model and --heads")
        kv_heads = self.kv_heads or self.heads
        d_head = head_width(self.d_model, self.heads, kv_heads, self.d_head)
        layer = AttentionLayer("", 0, self.d_model, self.heads, kv_heads, d_head, d_head)
        notes = () if self.layers else ("These figures are for one layer; give --layers for a whole model.",)
        return ModelShape(_repeated(layer, self.layers or 1), notes=notes)

    def apply(self, shape: ModelShape) -> ModelShape:
        if self == ShapeOverrides():
            return shape
        if any(layer.plan for layer in shape.layers):
            note = "The windows of this checkpoint's heads do not apply to the changed shape."
            layers = tuple(replace(layer, plan=None) for layer in shape.layers)
            shape = replace(shape, layers=layers, notes=(*shape.notes, note))
        if self.kv_heads and self == ShapeOverrides(kv_heads=self.kv_heads):
            return _regrouped(shape, self.kv_heads)
        alike = list(count_alike(shape.layers))
        old = alike[0] if len(alike) == 1 else None
        if old is None or old.latent or old.gate_width or not old.heads or old.d_value != old.d_head:
            raise ManyheadsError(
                "this model is not a stack of equal, ordinary attention layers, so only --kv-heads can be "
                "changed; for other shapes leave the model out and give all the numbers"
            )
        d_model = self.d_model or old.d_model
        heads = self.heads or old.heads
        kv_heads = self.kv_heads or (heads if old.kv_heads == old.heads else old.kv_heads)
        # A width that the config sets apart from d_model / heads stays as it is.
        explicit = None if old.d_head * old.heads == old.d_model else old.d_head
        d_head = head_width(d_model, heads, kv_heads, self.d_head or explicit)
        new = replace(old, d_model=d_model, heads=heads, kv_heads=kv_heads, d_head=d_head, d_value=d_head)
        if self.layers:
            return replace(shape, layers=_repeated(new, self.layers))
        return replace(shape, layers=tuple(replace(new, index=layer.index) for layer in shape.layers))


def _repeated(layer: AttentionLayer, count: int) -> tuple[AttentionLayer, ...]:
    return tuple(replace(layer, index=index) for index in range(count))


def _regrouped(shape: ModelShape, kv_heads: int) -> ModelShape:
    counts = sorted({layer.heads for layer in shape.layers} - {0})
    if gcd(*counts) % kv_heads:
        raise ManyheadsError(
            f"{kv_heads} KV heads do not divide {' and '.join(map(str, counts))} heads; "
            f"use {nearest_divisors(gcd(*counts), kv_heads)} KV heads"
        )
    return replace(shape, layers=tuple(with_kv_heads(layer, kv_heads) for layer in shape.layers))
