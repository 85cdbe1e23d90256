"""Stock transformers models whose attention layers have their own numbers of heads and KV heads.

manyheads copies this file into every checkpoint whose shape no stock config can state. It needs only torch and
transformers. `ManyheadsX` is the stock class `X`, with its attention layers resized to the `manyheads` record in
the config. The record's `traits` say what the family's attention computes.
"""

import inspect
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

PREFIX = "Manyheads"
FORMAT_VERSION = 1


class ReshapedAttention:
    """Replaces a stock attention module's forward pass. The cache holds each KV head once."""

    config: Any
    training: bool
    layer_idx: int
    stock_class: type[nn.Module]
    argument_names: list[str]
    traits: dict[str, Any]
    qkv_names: tuple[str, ...]
    out_name: str | None  # None where the output projection lives in a sibling module
    d_head: int
    kv_of_head: tuple[int, ...]
    bias_columns: list[int]  # T5: each head's column of the position bias that all layers share
    has_relative_attention_bias: bool  # T5: whether this layer makes that bias
    compute_bias: Any

    @property
    def num_key_value_groups(self) -> int:
        """How many heads read each KV head that the backend is given."""
        heads = len(self.kv_of_head)
        kv_heads = len(set(self.kv_of_head))
        even = self.kv_of_head == tuple(head * kv_heads // heads for head in range(heads))
        # Several families' eager functions know nothing of groups.
        grouped = even and heads % kv_heads == 0 and self.config._attn_implementation not in (None, "eager")
        return heads // kv_heads if grouped else 1

    def forward(self, *arguments: Any, **keywords: Any) -> tuple[Tensor | None, ...]:
        given = dict(zip(self.argument_names, arguments, strict=False)) | keywords
        hidden = given.pop("hidden_states")
        mask = given.pop(self.traits["mask_argument"], None)
        source = given.pop("key_value_states", None)
        rotation = given.pop("position_embeddings", None)
        position_bias = given.pop("position_bias", None)
        # The cache's argument has different names in different families and releases.
        caches = [given.pop(name) for name, value in list(given.items()) if isinstance(value, Cache)]
        past = caches[0] if caches else None
        passes_bias_on = self.traits["position_bias"] == "own"
        makes_bias = passes_bias_on and position_bias is None and self.has_relative_attention_bias
        seen_tokens = int(past.get_seq_length(self.layer_idx)) if past is not None and makes_bias else 0

        query, key, value = self._project(hidden, source, rotation, past)
        if makes_bias:
            position_bias = self.compute_bias(
                hidden.shape[1], key.shape[2], device=hidden.device, past_seen_tokens=seen_tokens
            )
        if self.kv_of_head:
            if position_bias is not None:
                given["position_bias"] = position_bias[:, self.bias_columns]
            z, pattern = self._attend(query, key, value, mask, given)
            z = z.flatten(2)
        else:
            z, pattern = hidden[..., :0], None

        output = getattr(self, self.out_name)(z) if self.out_name else z
        if self.traits["output_dropout"]:
            output = self._trait("output_dropout")(output)
        return (output, position_bias, pattern) if passes_bias_on else (output, pattern)

    def _trait(self, name: str) -> Any:
        """The stock module's attribute that a trait points to, or None if the family has no such thing."""
        path = self.traits[name]
        return None if path is None else attrgetter(path)(self)

    def _project(
        self, hidden: Tensor, source: Tensor | None, rotation: tuple[Tensor, Tensor] | None, past: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, and all keys and values so far, as [batch, heads, position, d_head]."""
        filled = None
        if isinstance(past, EncoderDecoderCache):
            filled = past.is_updated
            past = past.self_attention_cache if source is None else past.cross_attention_cache
        if not self.kv_of_head:
            # The model reads its position from the cache, so even a layer without heads must advance it.
            key = value = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
            if past is not None and source is None:
                key, value = past.update(key, value, self.layer_idx)
            return hidden, key, value
        projections = [getattr(self, name) for name in self.qkv_names]
        query = self._by_head(projections[0](hidden))
        if source is not None and filled is not None and filled.get(self.layer_idx):
            kept = past.layers[self.layer_idx]
            return query, kept.keys, kept.values

        if len(projections) == 1:
            kv_heads = len(set(self.kv_of_head))
            query, key, value = query.split([len(self.kv_of_head), kv_heads, kv_heads], 1)
        else:
            key = self._by_head(projections[1](hidden if source is None else source))
            value = self._by_head(projections[2](hidden if source is None else source))
        if self.traits["qk_norms"]:
            query_norm, key_norm = attrgetter(*self.traits["qk_norms"])(self)
            query, key = query_norm(query), key_norm(key)
        if rotation is not None:
            query, key = rotate(query, *rotation), rotate(key, *rotation)
        if past is not None:
            key, value = past.update(key, value, self.layer_idx)
            if source is not None and filled is not None:
                filled[self.layer_idx] = True
        return query, key, value

    def _by_head(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.d_head)).transpose(1, 2)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        if key.shape[1] * self.num_key_value_groups != query.shape[1]:
            key = key[:, list(self.kv_of_head)]
            value = value[:, list(self.kv_of_head)]
        if self.traits["softcap"]:
            options["softcap"] = self._trait("softcap")
        if self.traits["window"]:
            options["sliding_window"] = self._trait("window")
        dropout = self._trait("dropout") if self.training else 0.0
        eager = sys.modules[self.stock_class.__module__].eager_attention_forward
        backend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
        return backend(
            self, query, key, value, mask, dropout=dropout, scaling=self._trait("scaling"), **options
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on as many leading dimensions as `cos` covers."""
    rotary, plain = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = rotary.chunk(2, -1)
    rotated = rotary * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return torch.cat([rotated, plain], -1) if plain.shape[-1] else rotated


def reshape(
    root: nn.Module,
    attention_path: str,
    qkv_names: Sequence[str],
    out_path: str,
    d_head: int,
    kv_of_head: Sequence[int],
    columns: Sequence[int],
    traits: dict[str, Any],
) -> None:
    """Resize one attention layer under `root`. Its new weights are still to be filled."""
    attention: Any = root.get_submodule(attention_path)
    if not isinstance(attention, ReshapedAttention):
        attention.__class__ = reshaped_class(attention.__class__)
    parent_path, _, out_name = out_path.rpartition(".")
    attention.out_name = out_name if parent_path == attention_path else None
    attention.qkv_names = tuple(qkv_names)
    attention.d_head = d_head
    attention.kv_of_head = tuple(kv_of_head)
    attention.bias_columns = list(columns)
    attention.traits = traits

    width = len(kv_of_head) * d_head
    kv_width = len(set(kv_of_head)) * d_head
    widths = [width + 2 * kv_width] if len(qkv_names) == 1 else [width, kv_width, kv_width]
    for name, outputs in zip(qkv_names, widths, strict=True):
        setattr(attention, name, _resized(getattr(attention, name), outputs=outputs))
    root.set_submodule(out_path, _resized(root.get_submodule(out_path), inputs=width))


def _resized(old: Any, inputs: int | None = None, outputs: int | None = None) -> nn.Module:
    old_inputs, old_outputs = old.weight.shape if isinstance(old, Conv1D) else old.weight.shape[::-1]
    inputs = old_inputs if inputs is None else inputs
    outputs = old_outputs if outputs is None else outputs
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # about initialising an empty tensor
        # GPT-2's Conv1D cannot have a width of zero.
        transposed = isinstance(old, Conv1D) and inputs and outputs
        new = Conv1D(outputs, inputs) if transposed else nn.Linear(inputs, outputs, bias=old.bias is not None)
    new = new.to(old.weight.dtype).to_empty(device=old.weight.device).train(old.training)
    for name, parameter in new.named_parameters():
        nn.init.zeros_(parameter).requires_grad_(getattr(old, name).requires_grad)
    return new


def _reshape_model(model: Any) -> None:
    record = model.config.manyheads
    if record["format_version"] != FORMAT_VERSION:
        raise ValueError(f"this file reads format_version {FORMAT_VERSION}, not {record['format_version']}")
    present = dict(model.base_model.named_modules())
    for layer in record["layers"].values():
        if layer["attention"] in present:
            shape = record["d_head"], layer["kv_of_head"], layer["bias_columns"]
            reshape(
                model.base_model, layer["attention"], layer["qkv"], layer["out"], *shape, record["traits"]
            )


@cache
def reshaped_class(stock: Any) -> Any:
    """The counterpart of a stock config, model or attention class."""
    name = PREFIX + stock.__name__
    members: dict[str, Any] = {"__module__": __name__}
    if issubclass(stock, transformers.PreTrainedConfig):
        # `_auto_class` makes `save_pretrained` copy this file along.
        members |= {"model_type": f"manyheads_{stock.model_type}", "_auto_class": "AutoConfig"}
        return type(name, (stock,), members)
    if not issubclass(stock, transformers.PreTrainedModel):
        arguments = list(inspect.signature(stock.forward).parameters)[1:]
        return type(
            name, (ReshapedAttention, stock), members | {"stock_class": stock, "argument_names": arguments}
        )

    def initialise(self: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        stock.__init__(self, config, *arguments, **keywords)
        _reshape_model(self)

    members["__init__"] = initialise
    members["config_class"] = reshaped_class(stock.config_class)
    # A static cache must take each layer's shape from its first keys, not from the config's one head count.
    members["_get_static_cache_init_shape"] = lambda self: None
    # transformers decides these by reading the source of a class's module.
    members["_can_set_attn_implementation"] = classmethod(lambda cls: True)
    return type(name, (stock,), members)


def __getattr__(name: str) -> Any:
    """Build `ManyheadsX` when `auto_map` asks for it."""
    stock = getattr(transformers, name.removeprefix(PREFIX), None) if name.startswith(PREFIX) else None
    if not (
        isinstance(stock, type)
        and issubclass(stock, transformers.PreTrainedConfig | transformers.PreTrainedModel)
    ):
        raise AttributeError(name)
    return reshaped_class(stock)
