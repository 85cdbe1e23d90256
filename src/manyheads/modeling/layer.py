"""A stock attention module with its own heads, KV heads and windows. Its `traits` say what the family computes."""

import inspect
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from .attention import Softmax, WindowedPass, grouped_attention
from .cache import WindowedCacheLayer
from .keeps import Keep
from .patterns import spread_out, whole_attention
from .rope import rotate, whole_rotation
from .rounding import Rounding
from .static import StaticWindowedLayer

PREFIX = "Manyheads"
HOOKS_BACKEND = "manyheads"  # the attention function of manyheads' hooks, which takes a mask for each head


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
    keeps: tuple[Keep, ...] = ()  # for each KV head; empty if all keep everything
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
        query, key, value = self._project(query, hidden, source, rotation, None if self.keeps else past)
        if makes_bias:
            position_bias = self.compute_bias(
                hidden.shape[1], key.shape[2], device=hidden.device, past_seen_tokens=seen_tokens
            )
        if self.kv_of_head:
            if position_bias is not None:
                given["position_bias"] = position_bias[:, self.bias_columns]
            if self.keeps:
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
                z = grouped_attention(query, key, value, mask, self.kv_of_head, self._softmax())
                return z.transpose(1, 2), None
            key = key[:, list(self.kv_of_head)]
            value = value[:, list(self.kv_of_head)]
        return self._call_backend(query, key, value, mask, options)

    def _call_backend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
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
        softmax = self._softmax()
        return backend(
            self, query, key, value, mask, dropout=softmax.dropout, scaling=softmax.scaling, **options
        )

    def _attend_in_windows(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, past: Any, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """`key` and `value` are those of the new tokens alone."""
        backend = self.config._attn_implementation or "eager"
        if backend not in ("sdpa", "eager", HOOKS_BACKEND):
            raise ValueError(
                f"the attention backend {backend!r} knows no window for each head, and would run the intact model; "
                "load with attn_implementation='sdpa'"
            )
        cached = self.windowed_cache(past)
        positions = options.get("position_ids")
        wants_pattern = options.get("output_attentions", self.config.output_attentions)
        if cached.is_compileable:
            if backend == HOOKS_BACKEND or wants_pattern:
                raise ValueError("a static cache of windows gives no patterns; use the default DynamicCache")
            if not cached.is_initialized:
                cached.allocate(key, self.kv_of_head, self._softmax(), self._rounding())
            return cached.attend(query, key, value, mask, positions), None

        current = WindowedPass.begin(cached, self.kv_of_head, self._rounding(), key, mask, positions)
        if backend == "sdpa" or (backend == "eager" and not wants_pattern):
            return current.attend(query, key, value, self._softmax()).transpose(1, 2), None

        # Whole patterns are wanted, so for a moment this one layer has every position.
        key, value, visible, rounded = spread_out(current, key, value)
        if backend == "eager":
            z, pattern = whole_attention(query, key, value, visible, rounded, self._softmax())
            return z.transpose(1, 2), pattern
        return self._call_backend(query, key, value, visible, options | {"rounded": rounded})

    def windowed_cache(self, past: Any) -> Any:
        place = past, self.layer_idx, self.keeps, self._trait("window")
        return StaticWindowedLayer.within(*place, self.config) or WindowedCacheLayer.within(*place)

    def _rounding(self) -> Rounding | None:
        return self.rounding.read() if hasattr(self, "rounding") else None

    def _softmax(self) -> Softmax:
        scaling = self._trait("scaling") if self.traits["scaling"] else self.d_head**-0.5
        dropout = self._trait("dropout") if self.training and self.traits["dropout"] else 0.0
        return Softmax(scaling, self._trait("softcap"), self._trait("sinks"), dropout)

    def _uses_plain_sdpa(self, options: dict[str, Any]) -> bool:
        is_sdpa = self.config._attn_implementation == "sdpa"
        return is_sdpa and "position_bias" not in options and self._softmax().is_plain

    def __reduce_ex__(self, _: Any) -> Any:
        """The class is made at run time, so pickle cannot find it by its name."""
        return _blank, (self.stock_class,), self.__getstate__()


def _blank(stock: Any) -> Any:
    return object.__new__(attention_class(stock))


@cache
def attention_class(stock: Any) -> Any:
    arguments = list(inspect.signature(stock.forward).parameters)[1:]
    members = {"__module__": __name__, "stock_class": stock, "argument_names": arguments}
    return type(PREFIX + stock.__name__, (ReshapedAttention, stock), members)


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
        attention.__class__ = attention_class(attention.__class__)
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
