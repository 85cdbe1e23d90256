"""Stock transformers models whose attention layers have their own heads, KV heads and windows.

manyheads copies this file into every checkpoint whose shape no stock config can state. It needs only torch and
transformers. `ManyheadsX` is the stock class `X`, with its attention layers resized to the `manyheads` record in
the config. The record's `traits` say what the family's attention computes.
"""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

PREFIX = "Manyheads"
FORMAT_VERSIONS = (1, 2)  # the second adds windows
SINK_TOKENS = 4  # the first tokens of a sequence, which every window keeps
_QUERY_BLOCK = 256  # a long prompt's queries attend this many at a time, so a window skips most keys
_SPARE_SHARE = 64  # a growing cache reserves one part in this many, so that most steps copy nothing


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
    windows: tuple[int | None, ...] = ()  # for each KV head; empty if all see the whole context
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

        if rotation is not None:
            has_rope = not self.traits["rotary_if"] or self._trait("rotary_if")
            rotation = whole_rotation(rotation, self.traits["rotary"]) if has_rope else None
        query, gate = self._project_query(hidden)
        query, key, value = self._project(query, hidden, source, rotation, None if self.windows else past)
        if makes_bias:
            position_bias = self.compute_bias(
                hidden.shape[1], key.shape[2], device=hidden.device, past_seen_tokens=seen_tokens
            )
        if self.kv_of_head:
            if position_bias is not None:
                given["position_bias"] = position_bias[:, self.bias_columns]
            if self.windows:
                z, pattern = self._attend_in_windows(query, key, value, mask, past, given)
            else:
                z, pattern = self._attend(query, key, value, mask, given)
            z = (z if gate is None else z * gate.sigmoid()).flatten(2)
        else:
            z, pattern = hidden[..., :0], None
            if given.get("output_attentions"):
                # Whisper's word timestamps look each layer up by its number.
                pattern = hidden.new_zeros(hidden.shape[0], 0, hidden.shape[1], key.shape[2])

        output = getattr(self, self.out_name)(z) if self.out_name else z
        if self.traits["output_dropout"]:
            output = self._trait("output_dropout")(output)
        return (output, position_bias, pattern) if passes_bias_on else (output, pattern)

    def _trait(self, name: str) -> Any:
        """The stock module's attribute that a trait points to, or None if the family has no such thing."""
        path = self.traits[name]
        return None if path is None else attrgetter(path)(self)

    def _project_query(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """The first projection's output, less any gate on the heads' outputs; and that gate, by head."""
        projected = getattr(self, self.qkv_names[0])(hidden)
        if not self.traits["output_gate"]:
            return projected, None
        query, gate = projected.unflatten(-1, (len(self.kv_of_head), 2, self.d_head)).unbind(-2)
        return query.flatten(-2), gate

    def _project(
        self,
        query: Tensor,
        hidden: Tensor,
        source: Tensor | None,
        rotation: tuple[Tensor, Tensor] | None,
        past: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, and all keys and values so far, as [batch, heads, position, d_head]."""
        filled = None
        if isinstance(past, EncoderDecoderCache):
            filled = past.is_updated
            past = past.self_attention_cache if source is None else past.cross_attention_cache
        if not self.kv_of_head:
            # The model reads its position from the cache, so even a layer without heads must advance it.
            key = value = hidden.new_zeros(
                hidden.shape[0], 1, (hidden if source is None else source).shape[1], 1
            )
            if past is not None and (source is None or not past.get_seq_length(self.layer_idx)):
                key, value = past.update(key, value, self.layer_idx)
            return hidden, key, value
        projections = [getattr(self, name) for name in self.qkv_names]
        query = self._by_head(query)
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
            query, key = self._normed(query_norm, query), self._normed(key_norm, key)
        if rotation is not None:
            query, key = rotate(query, *rotation), rotate(key, *rotation)
        if past is not None:
            key, value = past.update(key, value, self.layer_idx)
            if source is not None and filled is not None:
                filled[self.layer_idx] = True
        return query, key, value

    def _normed(self, norm: nn.Module, heads: Tensor) -> Tensor:
        if self.traits["norm_across_heads"]:
            return self._by_head(norm(heads.transpose(1, 2).flatten(2)))
        return norm(heads)

    def _by_head(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.d_head)).transpose(1, 2)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        if key.shape[1] * self.num_key_value_groups != query.shape[1]:
            if (
                query.shape[2] == 1
                and self._uses_plain_sdpa(options)
                and (mask is None or mask.shape[1] == 1)
            ):
                return self._grouped_sdpa(query, key, value, mask, self.kv_of_head).transpose(1, 2), None
            key = key[:, list(self.kv_of_head)]
            value = value[:, list(self.kv_of_head)]
        if self.traits["softcap"]:
            options["softcap"] = self._trait("softcap")
        if self.traits["window"]:
            options["sliding_window"] = self._trait("window")
        if self.traits["sinks"]:
            options["s_aux"] = self._trait("sinks")
        # T5's function is the plainest that takes a position bias.
        home = (
            self.stock_class.__module__
            if self.traits["uses_interface"]
            else "transformers.models.t5.modeling_t5"
        )
        eager = import_module(home).eager_attention_forward
        backend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
        return backend(
            self, query, key, value, mask, dropout=self._dropout(), scaling=self._scaling(), **options
        )

    def _scaling(self) -> float:
        return self._trait("scaling") if self.traits["scaling"] else self.d_head**-0.5

    def _dropout(self) -> float:
        return self._trait("dropout") if self.training and self.traits["dropout"] else 0.0

    def _uses_plain_sdpa(self, options: dict[str, Any]) -> bool:
        return (
            self.config._attn_implementation == "sdpa"
            and "position_bias" not in options
            and not self.traits["sinks"]
        )

    def _grouped_sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, kv_of_head: Sequence[int]
    ) -> Tensor:
        """Attention for groups of any sizes, as [batch, heads, query, d_head]. No mask means a causal one."""
        options: dict[str, Any] = {"scale": self._scaling(), "dropout_p": self._dropout()}
        if query.shape[2] > 1:
            key, value = key[:, list(kv_of_head)], value[:, list(kv_of_head)]
            return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, **options)
        # A group's heads pose as the queries of one head, so that no key or value is copied.
        by_group, by_head = _group_layout(tuple(kv_of_head))
        query = _take(query, by_group).reshape(query.shape[0], key.shape[1], -1, self.d_head)
        z = scaled_dot_product_attention(query, key, value, mask, **options)
        return _take(z.reshape(z.shape[0], -1, 1, self.d_head), by_head)

    def _attend_in_windows(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, past: Any, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """`key` and `value` are those of the new tokens alone."""
        backend = self.config._attn_implementation or "eager"
        if "flash" in backend or "flex" in backend or "paged" in backend:
            raise ValueError(f"{backend} has no window for each head; load with attn_implementation='sdpa'")
        cached = self._windowed_cache(past)
        if query.shape[2] == 1 and mask is None and self._uses_plain_sdpa(options) and cached.can_step():
            outputs = [
                self._grouped_sdpa(_take(query, group.heads), keys, values, None, group.kv_of_head)
                for group, keys, values in cached.step(key, value)
            ]
            return cached.in_head_order(outputs), None
        tokens = cached.advance(query, mask)
        if not self._uses_plain_sdpa(options):
            # Eager attention and hooks see whole patterns, so for a moment this one layer has every position.
            key, value, visible = cached.spread_out(key, value, tokens)
            scores = query.new_zeros(()).where(
                visible[:, list(self.kv_of_head)], torch.finfo(query.dtype).min
            )
            return self._attend(query, key, value, scores, options)
        outputs = []
        for group in cached.groups:
            new = _take(query, group.heads), _take(key, group.kv_heads), _take(value, group.kv_heads)
            size = _QUERY_BLOCK if group.window else query.shape[2]
            blocks = []
            for start in range(0, query.shape[2], size):
                block = slice(start, start + size)
                queries, keys, values = (tensor[:, :, block] for tensor in new)
                keys, values, _, block_mask = group.extend(keys, values, tokens.sliced(block))
                blocks.append(self._grouped_sdpa(queries, keys, values, block_mask, group.kv_of_head))
            outputs.append(torch.cat(blocks, 2))
        return cached.in_head_order(outputs), None

    def _windowed_cache(self, past: Any) -> "WindowedCacheLayer":
        """This layer's part of the cache. It takes the place of the empty one that the model or the user made."""
        if past is None:
            return WindowedCacheLayer(self.windows, self.kv_of_head, self._trait("window"))
        while len(past.layers) <= self.layer_idx:
            past.layers.append(past.layer_class_to_replicate())
        layer = past.layers[self.layer_idx]
        if isinstance(layer, WindowedCacheLayer):
            return layer
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or past.offloading:
            raise ValueError(
                "a static, quantized or offloaded cache has no window for each head; use the default DynamicCache"
            )
        if layer.get_seq_length():
            raise ValueError("this cache was filled by a model without windows; start from an empty one")
        past.layers[self.layer_idx] = WindowedCacheLayer(self.windows, self.kv_of_head, self._trait("window"))
        return past.layers[self.layer_idx]


@dataclass
class _NewTokens:
    """The tokens of one forward pass."""

    start: int  # the first one's column. Columns count padding too
    ranks: Tensor  # [batch, query]: how many real tokens come before each, or -1 for padding
    allowed: Tensor | None  # [batch, query, column]: the model's own mask, or None if that is just causal

    def sliced(self, block: slice) -> "_NewTokens":
        allowed = None if self.allowed is None else self.allowed[:, block]
        return _NewTokens(self.start + block.start, self.ranks[:, block], allowed)


class _HeadGroup:
    """The KV heads of a layer that have one window, and the entries that they cache."""

    def __init__(
        self, kv_of_head: Sequence[int], kv_heads: list[int], window: int | None, sinks: int
    ) -> None:
        self.heads = [head for head, kv_head in enumerate(kv_of_head) if kv_head in kv_heads]
        self.kv_of_head = [kv_heads.index(kv_of_head[head]) for head in self.heads]  # within the group
        self.kv_heads = kv_heads
        self.window = window
        self.sinks = sinks
        # keys and values are [batch, kv_heads, slot, d_head]. A window's slots are in no order, since RoPE has
        # already put each key's position into it; so it also holds their columns and ranks, as [batch, slot].
        self.held: dict[str, Tensor] = {}
        self.replaced = (
            0  # slots written in place since they were last sorted, with the oldest token at the end
        )

    def extend(
        self, key: Tensor, value: Tensor, tokens: _NewTokens
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Take in new tokens. Gives the keys and values that they may read, their columns, and a mask."""
        end = tokens.start + key.shape[2]
        if self.window is None:
            self._append(key, value, tokens.start)
            visible = None if tokens.allowed is None else tokens.allowed[:, None]
            columns = torch.arange(end, device=key.device).expand(key.shape[0], -1)
            return self.held["keys"][:, :, :end], self.held["values"][:, :, :end], columns, visible

        columns = torch.arange(tokens.start, end, device=key.device).expand(key.shape[0], -1)
        new = {"keys": key, "values": value, "columns": columns, "ranks": tokens.ranks}
        if key.shape[2] == 1 and tokens.start >= self.sinks + self.window and self.may_write_in_place():
            self._replace_oldest(new)
            read = self.held
            visible = read["ranks"][:, None] >= 0
        else:
            read = {name: self._joined(name, tensor) for name, tensor in new.items()}
            self._keep_newest(read)
            ranks = read["ranks"][:, None]
            distances = tokens.ranks[:, :, None] - ranks
            visible = (ranks >= 0) & (distances >= 0) & ((distances < self.window) | (ranks < self.sinks))
        if tokens.allowed is not None:
            visible = visible & tokens.allowed.gather(2, read["columns"][:, None].expand_as(visible))
        return read["keys"], read["values"], read["columns"], visible[:, None]

    def step(self, key: Tensor, value: Tensor, column: int) -> tuple[Tensor, Tensor]:
        """`extend` for one token, where no row has padding and the window is full, so that no mask is needed."""
        if self.window is None:
            self._append(key, value, column)
            return self.held["keys"][:, :, : column + 1], self.held["values"][:, :, : column + 1]
        slot = self.sinks + self.window - 1 - self.replaced % self.window
        self.replaced += 1
        self.held["keys"][:, :, slot : slot + 1] = key
        self.held["values"][:, :, slot : slot + 1] = value
        self.held["columns"][:, slot] = column
        self.held["ranks"][:, slot] = column
        return self.held["keys"], self.held["values"]

    def _append(self, key: Tensor, value: Tensor, start: int) -> None:
        end = start + key.shape[2]
        has_room = start > 0 and end <= self.held["keys"].shape[2] and self.may_write_in_place()
        for name, new in (("keys", key), ("values", value)):
            if has_room:
                self.held[name][:, :, start:end] = new
                continue
            earlier = self.held[name][:, :, :start] if start else new[:, :, :0]
            spare = new.new_zeros(*new.shape[:2], start // _SPARE_SHARE, new.shape[3])
            self.held[name] = torch.cat([earlier, new, spare], 2)

    def may_write_in_place(self) -> bool:
        read_only = self.held["keys"].is_inference() and not torch.is_inference_mode_enabled()
        return not (torch.is_grad_enabled() or self.held["keys"].requires_grad or read_only)

    def _joined(self, name: str, new: Tensor) -> Tensor:
        return torch.cat([self.held[name], new], 2 if new.ndim == 4 else 1) if self.held else new

    def _worth(self, ranks: Tensor) -> Tensor:
        """Padding goes first, then the oldest token, and a sink never."""
        return ranks.masked_fill((ranks >= 0) & (ranks < self.sinks), torch.iinfo(ranks.dtype).max)

    def _replace_oldest(self, new: dict[str, Tensor]) -> None:
        slot = self._worth(self.held["ranks"]).argmin(1, keepdim=True)
        self.replaced += 1
        for name, tensor in new.items():
            if tensor.ndim == 4:
                self.held[name].scatter_(2, slot[:, None, :, None].expand_as(tensor), tensor)
            else:
                self.held[name].scatter_(1, slot, tensor)

    def _keep_newest(self, entries: dict[str, Tensor]) -> None:
        count = min(self.sinks + (self.window or 0), entries["ranks"].shape[1])
        slots = self._worth(entries["ranks"]).topk(count).indices
        self.replaced = 0
        # Gathering copies, and so frees what is dropped. A slice would keep it alive.
        self.held = {
            name: tensor.take_along_dim(slots[:, None, :, None], 2)
            if tensor.ndim == 4
            else tensor.gather(1, slots)
            for name, tensor in entries.items()
        }


class WindowedCacheLayer(DynamicLayer):
    """One layer's cache, in which each KV head holds only the first tokens and its own window of recent ones."""

    is_croppable = False

    def __init__(
        self, windows: Sequence[int | None], kv_of_head: Sequence[int], own_window: int | None
    ) -> None:
        """`own_window` is the sliding window that the stock layer has, which no head sees beyond."""
        super().__init__()
        self.is_initialized = True
        self.length = 0
        self.real_tokens: Tensor | None = None  # [batch, 1]
        self.padded = False
        if own_window:
            windows = [min(window or own_window, own_window) for window in windows]
        self.groups = []
        for window in dict.fromkeys(windows):
            kv_heads = [kv_head for kv_head in range(len(windows)) if windows[kv_head] == window]
            self.groups.append(
                _HeadGroup(kv_of_head, kv_heads, window, 0 if window == own_window else SINK_TOKENS)
            )
        order = [head for group in self.groups for head in group.heads]
        self._head_order = [order.index(head) for head in range(len(order))]
        self._filled_at = max(group.sinks + (group.window or 0) for group in self.groups)

    def in_head_order(self, outputs: list[Tensor]) -> Tensor:
        """The groups' outputs as one `z` of [batch, query, heads, d_head]."""
        return _take(torch.cat(outputs, 1), self._head_order).transpose(1, 2)

    def can_step(self) -> bool:
        return (
            not self.padded
            and self.length >= self._filled_at
            and all(group.may_write_in_place() for group in self.groups)
        )

    def step(self, key: Tensor, value: Tensor) -> list[tuple[_HeadGroup, Tensor, Tensor]]:
        """The commonest call of all, with the fewest operations: each group's keys and values after one more token."""
        assert self.real_tokens is not None
        column = self.length
        self.length += 1
        self.real_tokens = self.real_tokens + 1
        return [
            (group, *group.step(_take(key, group.kv_heads), _take(value, group.kv_heads), column))
            for group in self.groups
        ]

    def advance(self, query: Tensor, mask: Tensor | None) -> _NewTokens:
        """Count the tokens of a forward pass. A padding token is one that the mask hides from itself."""
        batch, _, count, _ = query.shape
        start = self.length
        self.length += count
        if mask is None:
            allowed = None
            real = torch.ones(batch, count, dtype=torch.bool, device=query.device)
        else:
            allowed = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] > torch.finfo(mask.dtype).min / 2
            # A sliding layer's mask may leave out the columns that have left its window.
            allowed = pad(allowed, (self.length - allowed.shape[2], 0)).expand(batch, -1, -1)
            real = allowed.diagonal(start, 1, 2)
            self.padded = self.padded or not real.all()
        counts = real.cumsum(1) if self.real_tokens is None else real.cumsum(1) + self.real_tokens
        self.real_tokens = counts[:, -1:].clone()
        return _NewTokens(start, torch.where(real, counts - 1, -1), allowed)

    def spread_out(self, key: Tensor, value: Tensor, tokens: _NewTokens) -> tuple[Tensor, Tensor, Tensor]:
        """Take in new tokens. Gives keys and values with a column for each position, and each KV head's mask."""
        batch, kv_heads, count, d_head = key.shape
        all_keys = key.new_zeros(batch, kv_heads, self.length, d_head)
        all_values = torch.zeros_like(all_keys, dtype=value.dtype)
        all_visible = key.new_zeros(batch, kv_heads, count, self.length, dtype=torch.bool)
        causal = torch.ones_like(all_visible[:, :1]).tril(tokens.start)
        for group in self.groups:
            own = group.kv_heads
            keys, values, columns, visible = group.extend(key[:, own], value[:, own], tokens)
            visible = causal if visible is None else visible
            rows = columns[:, None, :, None].expand_as(keys)
            all_keys[:, own] = all_keys[:, own].scatter(2, rows, keys)
            all_values[:, own] = all_values[:, own].scatter(2, rows, values)
            all_visible[:, own] = torch.zeros_like(causal).scatter(
                3, columns[:, None, None].expand_as(visible), visible
            )
        return all_keys, all_values, all_visible

    def update(self, *_: Any, **__: Any) -> Any:
        raise ValueError("this cache holds windows, and serves only the model that filled it")

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.length = 0
        self.real_tokens = None
        self.padded = False
        for group in self.groups:
            group.held = {}

    def crop(self, tokens_to_remove: int) -> None:
        raise ValueError(
            "a windowed cache has dropped old tokens, so it cannot crop, as assisted and prompt-lookup decoding need"
        )

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.real_tokens is not None:
            indices = torch.as_tensor(indices, device=self.real_tokens.device)
            self.real_tokens = self.real_tokens[indices]
            for group in self.groups:
                group.held = {name: tensor[indices] for name, tensor in group.held.items()}

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.real_tokens is not None:
            self.batch_select_indices(torch.arange(len(self.real_tokens)).repeat_interleave(repeats))


@cache
def _group_layout(kv_of_head: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The heads by group, with short groups filled up by repeats; and where each head stands in that list."""
    groups = [
        [head for head, read in enumerate(kv_of_head) if read == kv] for kv in range(max(kv_of_head) + 1)
    ]
    size = max(map(len, groups))
    by_group = [head for group in groups for head in group + group[:1] * (size - len(group))]
    return by_group, [by_group.index(head) for head in range(len(kv_of_head))]


def _take(tensor: Tensor, heads: list[int]) -> Tensor:
    """These heads of a [batch, heads, ...] tensor. Neighbours need no copy."""
    if heads == list(range(heads[0], heads[0] + len(heads))):
        return tensor[:, heads[0] : heads[0] + len(heads)]
    return tensor[:, heads]


def whole_rotation(rotation: tuple[Tensor, Tensor], kind: str | None) -> tuple[Tensor, Tensor]:
    """RoPE's cos and sin with a column for each rotating dimension, where a family gives one for each pair."""
    cos, sin = rotation
    return (torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)) if kind == "half" else (cos, sin)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on as many leading dimensions as `cos` covers."""
    rotary, plain = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = rotary.chunk(2, -1)
    rotated = (rotary * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)
    return torch.cat([rotated, plain], -1) if plain.shape[-1] else rotated


def take_over(
    root: nn.Module,
    attention_path: str,
    qkv_names: Sequence[str],
    out_path: str,
    kv_of_head: Sequence[int],
    columns: Sequence[int],
    traits: dict[str, Any],
    config: Any,
) -> Any:
    """Give one attention module under `root` this file's forward pass, and return it."""
    attention: Any = root.get_submodule(attention_path)
    if not isinstance(attention, ReshapedAttention):
        attention.__class__ = reshaped_class(attention.__class__)
    parent_path, _, out_name = out_path.rpartition(".")
    attention.out_name = out_name if parent_path == attention_path else None
    attention.qkv_names = tuple(qkv_names)
    attention.d_head = attrgetter(traits["d_head"])(attention)
    attention.kv_of_head = tuple(kv_of_head)
    attention.bias_columns = list(columns)
    attention.traits = traits
    if not traits["uses_interface"]:
        attention.config = config
        attention.is_causal = False
    return attention


def resize(root: nn.Module, attention: Any, out_path: str) -> None:
    """Fit the parameters of a module that was taken over to its heads. They are still to be filled."""
    heads, traits = len(attention.kv_of_head), attention.traits
    width = heads * attention.d_head
    query_width = 2 * width if traits["output_gate"] else width
    kv_width = len(set(attention.kv_of_head)) * attention.d_head
    widths = [query_width, kv_width, kv_width]
    if len(attention.qkv_names) == 1:
        widths = [sum(widths)]
    for name, outputs in zip(attention.qkv_names, widths, strict=True):
        setattr(attention, name, _resized(getattr(attention, name), outputs=outputs))
    root.set_submodule(out_path, _resized(root.get_submodule(out_path), inputs=width))
    if traits["sinks"]:
        sinks = getattr(attention, traits["sinks"])
        setattr(attention, traits["sinks"], nn.Parameter(sinks.new_zeros(heads), sinks.requires_grad))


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
    if record["format_version"] not in FORMAT_VERSIONS:
        raise ValueError(f"this file reads format_version 1 or 2, not {record['format_version']}")
    present = dict(model.base_model.named_modules())
    for layer in record["layers"].values():
        if layer["attention"] in present:
            paths = layer["attention"], layer["qkv"], layer["out"]
            heads = layer["kv_of_head"], layer["bias_columns"]
            attention = take_over(model.base_model, *paths, *heads, record["traits"], model.config)
            resize(model.base_model, attention, layer["out"])
            attention.windows = tuple(layer.get("windows", ()))


def _refuse_continuous_batching(*_: Any, **__: Any) -> None:
    raise ValueError(
        "generate_batch pages its cache by the config's one head count, which these layers lack; use generate"
    )


@cache
def reshaped_class(stock: Any) -> Any:
    """The counterpart of a stock config, model or attention class."""
    name = PREFIX + stock.__name__
    members: dict[str, Any] = {"__module__": __name__}
    if issubclass(stock, transformers.PreTrainedConfig):
        # `_auto_class` makes `save_pretrained` copy this file along.
        members |= {"model_type": f"manyheads_{stock.model_type}", "_auto_class": "AutoConfig"}
        # transformers 5.15 renames the layer types of custom code, and stock LFM2 then cannot read its own.
        members["is_custom_code"] = classmethod(lambda cls: False)
        return type(name, (stock,), members)
    if not issubclass(stock, transformers.PreTrainedModel):
        arguments = list(inspect.signature(stock.forward).parameters)[1:]
        return type(
            name, (ReshapedAttention, stock), members | {"stock_class": stock, "argument_names": arguments}
        )

    def initialise(self: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        stock.__init__(self, config, *arguments, **keywords)
        _reshape_model(self)
        if stock.config_class.model_type == "whisper":
            # The speech pipeline knows Whisper by this name alone. A saved config takes the name of its class.
            self.config.model_type = "whisper"

    members["__init__"] = initialise
    members["config_class"] = reshaped_class(stock.config_class)
    # A static cache must take each layer's shape from its first keys, not from the config's one head count.
    members["_get_static_cache_init_shape"] = lambda self: None
    members["init_continuous_batching"] = _refuse_continuous_batching
    members["generate_batch"] = _refuse_continuous_batching
    # transformers decides these by reading the source of a class's module.
    members["_can_set_attn_implementation"] = classmethod(lambda cls: True)
    members["_can_set_experts_implementation"] = classmethod(
        lambda cls: stock._can_set_experts_implementation()
    )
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
