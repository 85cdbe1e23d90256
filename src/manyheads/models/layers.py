"""A model's attention layers, found through the family table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId, layer_name
from manyheads.modeling.layer import ReshapedAttention, take_over
from manyheads.models.families import AttentionSpec, Family, Traits, family_named, is_bundled
from manyheads.plan import Keep, LayerPlan, Plan, read_record


@dataclass(eq=False)
class Layer:
    """One attention layer. `spec` and `family` are None outside the family table, where it can only be observed."""

    stack: str
    index: int
    model: Any
    block: nn.Module
    attention: nn.Module
    out_path: str | None  # from the block
    head_ids: tuple[int, ...]  # each head's number in the original model
    kv_of_head: tuple[int, ...]
    d_head: int
    causal: bool
    spec: AttentionSpec | None = None
    family: Family | None = None
    pre_norm: bool = True
    turn: tuple[int, int] = (0, 1)  # layers that share one module: this is call i of every n
    original_count: int = 0  # of heads, before any edit
    recorded_keeps: tuple[Keep, ...] = ()  # if the config's record gives it windows
    blocks_before: tuple[nn.Module, ...] = ()  # in a hybrid, those without attention since the last layer

    @property
    def name(self) -> str:
        return layer_name(self.stack, self.index)

    @property
    def heads(self) -> list[HeadId]:
        return [HeadId(self.stack, self.index, number) for number in self.head_ids]

    @property
    def kv_heads(self) -> int:
        return len(set(self.kv_of_head))

    @property
    def device(self) -> torch.device:
        return next(self.block.parameters()).device

    @property
    def in_decoder(self) -> bool:
        """Whether its queries are the decoder's tokens of an encoder-decoder, or the caption beside an image."""
        return self.stack in ("dec", "cross", "text")

    @property
    def out(self) -> nn.Module:
        if self.out_path is None:
            raise ManyheadsError(
                f"found no output projection after {type(self.attention).__name__}, so its heads cannot be gated"
            )
        return self.block.get_submodule(self.out_path)

    @property
    def traits(self) -> Traits:
        assert self.family is not None, "call require_weights first"
        return self.family.traits

    @property
    def reshaped(self) -> bool:
        """Whether it has the bundled attention: ours, or the copy in a checkpoint that the user loaded."""
        ours = isinstance(self.attention, ReshapedAttention)
        return ours or is_bundled(self.model.config)

    @property
    def sliding_window(self) -> int | None:
        """The sliding window that the stock model gives the whole layer, if any."""
        return self.declared(self.family.traits.window) if self.family else None

    @property
    def keeps(self) -> tuple[Keep, ...]:
        """What each KV head keeps."""
        # A checkpoint that the user loaded brings its own classes, from the release that saved it.
        keeps = vars(self.attention).get("keeps", self.recorded_keeps)
        return tuple(Keep(keep.window, keep.bits) for keep in keeps) or (Keep(),) * self.kv_heads

    @property
    def plan(self) -> LayerPlan:
        name = layer_name(self.spec.stack, self.index) if self.spec else self.name
        heads = self.original_count, self.head_ids, self.kv_of_head
        return LayerPlan(name, self.d_head, *heads, self.keeps, self.sliding_window)

    @property
    def residual_scale(self) -> float:
        """The factor on what its block adds to the residual stream."""
        name = self.family and self.family.residual_scale
        return getattr(text_config(self.model), name) if name else 1.0

    @contextmanager
    def through_interface(self) -> Iterator[None]:
        """Within this, a module that never calls transformers' attention function, as MPNet's, does."""
        if self.spec is None or self.traits.uses_interface or self.reshaped:
            yield
            return
        attention = self.attention
        stock_class, attributes = type(attention), set(vars(attention))
        paths = self.spec.attention, self.spec.qkv, self.spec.out
        take_over(self.block, *paths, self.kv_of_head, self.head_ids, asdict(self.traits), self.model.config)
        try:
            yield
        finally:
            attention.__class__ = stock_class
            for name in vars(attention).keys() - attributes:
                delattr(attention, name)

    def declared(self, path: str | None) -> Any:
        """What one of the traits names in this layer's attention module, or None."""
        return None if path is None else attrgetter(path)(self.attention)

    def turns(self) -> Iterator[bool]:
        """For each call of the layer's modules, whether that call is this layer's."""
        mine, every = self.turn
        return (call % every == mine for call in count())


def plan_of(layers: Sequence[Layer]) -> Plan:
    """The plan that a live model follows now. In the middle of an edit, its config's record is out of date."""
    return Plan(tuple(layer.plan for layer in layers))


def even_groups(heads: int, kv_heads: int) -> tuple[int, ...]:
    """The KV head that each head reads, when neighbours share in equal groups."""
    return tuple(head * kv_heads // heads for head in range(heads))


def text_config(model: Any) -> Any:
    """The config of the model's text layers, which in a multimodal model is a part of the whole."""
    return model.config if model.config.is_encoder_decoder else model.config.get_text_config()


def family_of(model: Any) -> Family | None:
    # A stock block with cross-attention bolted on has layers that the table does not list.
    if getattr(model.config, "add_cross_attention", False):
        return None
    family = family_named(model.config.model_type, text_config(model).model_type)
    if family and family.only_if and not getattr(model.config, family.only_if):
        return None
    return family


def blocks_path(model: Any, spec: AttentionSpec) -> str | None:
    """Where the spec's blocks are under the base model, if this model has them."""
    modules = dict(model.base_model.named_modules())
    return next((path for path in spec.blocks if path in modules), None)


def listed_layers(model: Any, family: Family) -> list[Layer]:
    """The layers of a model in the family table, in the order in which they run."""
    specs = [spec for spec in family.specs if blocks_path(model, spec)]
    if not any(spec.stack == "enc" for spec in specs):
        specs = [spec for spec in specs if spec.stack != "cross"]
    record = read_record(model.config)
    recorded = Plan.from_record(record) if record else None
    layers = []
    for spec in specs:
        # A decoder or an encoder opened alone has one kind of head, which needs no prefix.
        stack = spec.stack if len(specs) > 1 else ""
        passed: list[nn.Module] = []
        for index, block in enumerate(model.base_model.get_submodule(blocks_path(model, spec))):
            if family.no_attention_in and text_config(model).layer_types[index] == family.no_attention_in:
                passed.append(block)
                continue
            layers.append(_listed_layer(model, family, spec, stack, index, block, recorded))
            layers[-1].blocks_before = tuple(passed)
            passed.clear()
    return sorted(layers, key=lambda layer: (layer.in_decoder, layer.index, layer.stack == "cross"))


def _listed_layer(
    model: Any, family: Family, spec: AttentionSpec, stack: str, index: int, block: Any, recorded: Plan | None
) -> Layer:
    attention = block.get_submodule(spec.attention)
    d_head = attrgetter(family.traits.d_head)(attention)
    keeps: tuple[Keep, ...] = ()
    if recorded:
        own = recorded.layer(layer_name(spec.stack, index))
        heads, head_ids, kv_of_head = own.original_heads, own.heads, own.kv_of_head
        keeps = own.keeps if own.is_windowed else ()
    else:
        heads = in_features(block.get_submodule(spec.out)) // d_head
        kv_heads = heads // attention.num_key_value_groups if family.grouped else heads
        head_ids, kv_of_head = tuple(range(heads)), even_groups(heads, kv_heads)
    # Any decoder attends in both directions once its config says so.
    made_bidirectional = getattr(text_config(model), "is_causal", True) is False
    return Layer(
        stack,
        index,
        model,
        block,
        attention,
        spec.out,
        head_ids=head_ids,
        kv_of_head=kv_of_head,
        d_head=d_head,
        causal=spec.causal
        or (family.traits.uses_interface and attention.is_causal and not made_bidirectional),
        spec=spec,
        family=family,
        pre_norm=getattr(model.config, family.pre_norm)
        if isinstance(family.pre_norm, str)
        else family.pre_norm,
        original_count=heads,
        recorded_keeps=keeps,
    )


def in_features(projection: Any) -> int:
    return projection.nx if isinstance(projection, Conv1D) else projection.in_features
