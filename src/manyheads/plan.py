"""A model's attention as plain data: each layer's heads, the KV head that each reads, and what each KV head keeps.

Edits choose a `Plan`, checkpoints record it, and runtimes and reports read it. Nothing here needs torch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.modeling.keeps import FIRST_TOKENS, WIDTHS, Keep

__all__ = ["FIRST_TOKENS", "WIDTHS", "Keep", "LayerPlan", "Plan", "read_record"]

RECORD = "manyheads"  # its key in config.json
RECORD_VERSION = 3  # version 2 added windows, and version 3 bits


@dataclass(frozen=True)
class LayerPlan:
    name: str  # such as "L3" or "enc.L3"
    d_head: int
    original_heads: int  # before any edit
    heads: tuple[int, ...]  # each one's number in the original model
    kv_of_head: tuple[int, ...]
    keeps: tuple[Keep, ...]  # one for each KV head
    sliding_window: int | None = None  # the stock model's own, which no head sees beyond

    @property
    def stack(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def index(self) -> int:
        return int(self.name.rpartition("L")[2])

    @property
    def kv_heads(self) -> int:
        return len(self.keeps)

    @property
    def is_windowed(self) -> bool:
        return any(keep.window for keep in self.keeps)

    @property
    def is_cross(self) -> bool:
        """Whether it caches the tokens of an encoder, and not its own."""
        return self.name.startswith("cross.")

    def head_bytes(self, keep: Keep, context: int, number_bytes: float = 2) -> int:
        """What one of its KV heads would hold with `keep`, after `context` tokens."""
        exact = keep.exact_tokens(context, self.sliding_window) * 2 * self.d_head * number_bytes
        rounded = keep.rounded_tokens(context, self.sliding_window) * keep.row_bytes(self.d_head)
        return ceil(exact) + rounded

    def cache_bytes(self, context: int, number_bytes: float = 2) -> int:
        if self.heads:
            return sum(self.head_bytes(keep, context, number_bytes) for keep in self.keeps)
        # A layer without heads still counts the tokens, with a key and a value of one number each.
        return 0 if self.is_cross else ceil(2 * min(context, self.sliding_window or context) * number_bytes)

    def keeping(self, heads: Sequence[int]) -> "LayerPlan":
        """Only the heads with these numbers, and the KV heads that they read."""
        reads = [self.kv_of_head[self.heads.index(head)] for head in heads]
        kv_heads = list(dict.fromkeys(reads))
        return replace(
            self,
            heads=tuple(heads),
            kv_of_head=tuple(map(kv_heads.index, reads)),
            keeps=tuple(self.keeps[kv_head] for kv_head in kv_heads),
        )

    def sharing(self, kv_of_head: Sequence[int]) -> "LayerPlan":
        """The same heads, which read new KV heads. Those keep everything."""
        return replace(self, kv_of_head=tuple(kv_of_head), keeps=(Keep(),) * len(set(kv_of_head)))


@dataclass(frozen=True)
class Plan:
    layers: tuple[LayerPlan, ...]

    @property
    def is_windowed(self) -> bool:
        return any(layer.is_windowed for layer in self.layers)

    @property
    def has_bits(self) -> bool:
        return any(keep.bits for layer in self.layers for keep in layer.keeps)

    def layer(self, name: str) -> LayerPlan:
        return next(layer for layer in self.layers if layer.name == name)

    def keeps_by_head(self) -> dict[str, Keep]:
        """By head id. Heads that share a KV head have the same one."""
        return {
            f"{layer.name}H{head}": layer.keeps[kv_head]
            for layer in self.layers
            for head, kv_head in zip(layer.heads, layer.kv_of_head, strict=True)
        }

    def with_keeps(self, keeps: Sequence[Keep]) -> "Plan":
        """`keeps` has one entry for each KV head of the model, layer after layer."""
        remaining = iter(keeps)
        return Plan(
            tuple(replace(layer, keeps=tuple(next(remaining) for _ in layer.keeps)) for layer in self.layers)
        )

    def cache_bytes(self, context: int, number_bytes: float = 2) -> int:
        """What one sequence holds after `context` tokens, where an exact number takes `number_bytes`.

        An encoder keeps no cache, and cross-attention caches the source, so neither is counted here.
        """
        decoding = [layer for layer in self.layers if layer.name.startswith(("L", "dec."))]
        return sum(layer.cache_bytes(context, number_bytes) for layer in decoding)

    def to_record(self) -> dict[str, Any]:
        """In the lowest version that can hold the plan, so that earlier releases open all that they can."""
        version = 3 if self.has_bits else 2 if self.is_windowed else 1
        record: dict[str, Any] = {"format_version": version, "d_head": self.layers[0].d_head}
        if self.is_windowed:
            record["sink_tokens"] = FIRST_TOKENS
        return record | {"layers": {layer.name: _entry(layer) for layer in self.layers}}

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], sliding_windows: Mapping[str, int | None] | None = None
    ) -> "Plan":
        """From a record of any version. The layers' own sliding windows are in the config, and are given by name."""
        _require_version(record)
        sliding_windows = sliding_windows or {}
        try:
            return cls(
                tuple(
                    _layer(name, entry, record["d_head"], sliding_windows.get(name))
                    # config.json sorts its keys as text, which puts L10 before L2.
                    for name, entry in sorted(record["layers"].items(), key=lambda item: _place(item[0]))
                )
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ManyheadsError(
                f"the config's {RECORD} record is damaged: {cause}; restore the checkpoint's own config.json"
            ) from error


def read_record(config: Any) -> dict[str, Any] | None:
    """The record of a transformers config, or of the fields of a config.json. Only an edited model has one."""
    record = config.get(RECORD) if isinstance(config, Mapping) else getattr(config, RECORD, None)
    if record is not None:
        _require_version(record)
    return record


def _require_version(record: Any) -> None:
    version = record.get("format_version") if isinstance(record, Mapping) else None
    if version not in range(1, RECORD_VERSION + 1):
        raise ManyheadsError(
            f"the checkpoint's {RECORD} record has format_version {version!r}, and this release reads up to "
            f"{RECORD_VERSION}; upgrade manyheads"
        )


def _entry(layer: LayerPlan) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "heads": list(layer.heads),
        "kv_of_head": list(layer.kv_of_head),
        "original_heads": layer.original_heads,
    }
    if layer.is_windowed:
        entry["windows"] = [keep.window for keep in layer.keeps]
    if any(keep.bits for keep in layer.keeps):
        entry["bits"] = [keep.bits and list(keep.bits) for keep in layer.keeps]
    return entry


def _layer(name: str, entry: Mapping[str, Any], d_head: int, sliding_window: int | None) -> LayerPlan:
    heads, kv_of_head = tuple(entry["heads"]), tuple(entry["kv_of_head"])
    keeps = Keep.from_entry(entry)
    if not all(type(number) is int and number >= 0 for number in (d_head, *heads, *kv_of_head)):
        raise ValueError(f"d_head, and the heads and kv_of_head of {name}, must be whole numbers")
    if len(kv_of_head) != len(heads) or set(kv_of_head) != set(range(len(keeps))):
        raise ValueError(f"kv_of_head of {name} must give each head a KV head, numbered from 0 without a gap")
    return LayerPlan(name, d_head, entry["original_heads"], heads, kv_of_head, keeps, sliding_window)


def _place(name: str) -> tuple[bool, int, bool]:
    """Layers run in this order: an encoder or image tower first, and cross-attention after self-attention."""
    stack, _, layer = name.rpartition(".")
    return stack in ("dec", "cross", "text"), int(layer.removeprefix("L")), stack == "cross"
