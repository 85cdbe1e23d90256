"""A model's attention layers, found through the family table."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import nn

from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId, layer_name
from manyheads.models.families import FAMILIES, AttentionSpec, Family, family_name
from manyheads.record import read_record


@dataclass(eq=False)
class Layer:
    """One attention layer. `site` is None outside the family table, where it can only be observed."""

    stack: str
    index: int
    model: nn.Module
    block: nn.Module
    attention: nn.Module
    out_path: str | None  # from the block
    head_ids: tuple[int, ...]  # each head's number in the original model
    kv_of_head: tuple[int, ...]
    d_head: int
    causal: bool
    spec: AttentionSpec | None = None
    pre_norm: bool = True
    turn: tuple[int, int] = (0, 1)  # layers that share one module: this is call i of every n
    original_count: int = 0  # of heads, before any edit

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
        """Whether its queries are the decoder's tokens of an encoder-decoder."""
        return self.stack in ("dec", "cross")

    @property
    def out(self) -> nn.Module:
        if self.out_path is None:
            raise ManyheadsError(
                f"found no output projection after {type(self.attention).__name__}, so its heads cannot be gated"
            )
        return self.block.get_submodule(self.out_path)

    def turns(self) -> Iterator[bool]:
        """For each call of the layer's modules, whether that call is this layer's."""
        mine, every = self.turn
        return (call % every == mine for call in count())


def even_groups(heads: int, kv_heads: int) -> tuple[int, ...]:
    """The KV head that each head reads, when neighbours share in equal groups."""
    return tuple(head * kv_heads // heads for head in range(heads))


def family_of(model: Any) -> Family | None:
    # A stock block with cross-attention bolted on has layers that the table does not list.
    if getattr(model.config, "add_cross_attention", False):
        return None
    family = FAMILIES.get(family_name(model.config.model_type))
    return None if family and family.only_if and not getattr(model.config, family.only_if) else family


def blocks_path(model: Any, spec: AttentionSpec) -> str | None:
    """Where the site's blocks are under the base model, if this model has them."""
    names = dict(model.base_model.named_modules())
    return next((path for path in spec.blocks if path in names), None)


def listed_layers(model: Any, family: Family) -> list[Layer]:
    """The layers of a model in the family table, in the order in which they run."""
    config = model.config.get_text_config() if not model.config.is_encoder_decoder else model.config
    pre_norm = getattr(config, family.pre_norm) if isinstance(family.pre_norm, str) else family.pre_norm
    record = read_record(model.config)
    paths = {spec: path for spec in family.specs if (path := blocks_path(model, spec))}
    has_encoder = any(spec.stack == "enc" for spec in paths)
    layers = []
    for spec, path in paths.items():
        if spec.stack == "cross" and not has_encoder:
            continue
        for index, block in enumerate(model.base_model.get_submodule(path)):
            attention = block.get_submodule(spec.attention)
            d_head = _first_attribute(
                attention, "head_dim", "head_size", "attention_head_size", "key_value_proj_dim"
            )
            heads = in_features(block.get_submodule(spec.out)) // d_head
            if record:
                entry = record["layers"][layer_name(spec.stack, index)]
                numbers, kv_of_head, heads = entry["heads"], entry["kv_of_head"], entry["original_heads"]
            else:
                numbers = range(heads)
                kv_of_head = even_groups(heads, heads // getattr(attention, "num_key_value_groups", 1))
            layer = Layer(
                # A decoder or an encoder opened alone has one kind of head, which needs no prefix.
                spec.stack if len(paths) == len(family.specs) else "",
                index,
                model,
                block,
                attention,
                spec.out,
                tuple(numbers),
                tuple(kv_of_head),
                d_head,
                attention.is_causal,
                spec,
                pre_norm,
                original_count=heads,
            )
            layers.append(layer)
    return sorted(layers, key=lambda layer: (layer.in_decoder, layer.index, layer.stack == "cross"))


def in_features(projection: nn.Module) -> int:
    return _first_attribute(projection, "in_features", "nx")


def _first_attribute(module: nn.Module, *names: str) -> int:
    return next(getattr(module, name) for name in names if hasattr(module, name))
