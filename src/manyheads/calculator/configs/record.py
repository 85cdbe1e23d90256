"""The head counts and windows of a checkpoint that manyheads has edited."""

from collections.abc import Sequence
from dataclasses import replace

from manyheads.calculator.configs.fields import Fields
from manyheads.calculator.layers import AttentionLayer, HeadWindow
from manyheads.errors import ManyheadsError
from manyheads.plan import RECORD_VERSION

RECORD = "manyheads"


def check_format(record: Fields) -> None:
    version = record.count("format_version")
    if version > RECORD_VERSION:
        raise ManyheadsError(
            f"the config's {record.prefix}format_version is {version}, and this manyheads reads up to "
            f"{RECORD_VERSION}; upgrade manyheads"
        )


def apply_record(record: Fields, layers: Sequence[AttentionLayer]) -> list[AttentionLayer]:
    d_head = record.count("d_head")
    listed = record.section("layers")
    unknown = listed.values.keys() - {layer.name for layer in layers}
    if unknown:
        raise ManyheadsError(
            f"the config's {record.prefix}layers lists {min(unknown)!r}, which is not an attention layer "
            "of this model; restore the checkpoint's own config.json"
        )

    def resized(layer: AttentionLayer) -> AttentionLayer:
        entry = listed.section(layer.name)
        heads = len(entry.counts("heads", least=0))
        kv_of_head = entry.counts("kv_of_head", heads, least=0)
        kv_heads = set(kv_of_head)
        if kv_heads != set(range(len(kv_heads))):
            raise entry.malformed("kv_of_head", "KV heads numbered from 0 without a gap")
        return replace(
            layer,
            heads=heads,
            kv_heads=len(kv_heads),
            d_head=d_head,
            d_value=d_head,
            head_windows=_head_windows(record, entry, kv_of_head, layer.window),
        )

    return [resized(layer) for layer in layers]


def _head_windows(
    record: Fields, entry: Fields, kv_of_head: list[int], layer_window: int | None
) -> tuple[HeadWindow, ...]:
    """A head keeps the sink tokens and its own window, and never more than its layer's sliding window."""
    if entry.get("windows") is None:
        return ()
    windows = entry.optional_counts("windows", len(set(kv_of_head)), least=0)
    if all(window is None for window in windows):
        return ()
    sinks = record.count("sink_tokens", least=0)
    held = [
        layer_window if window is None else min(sinks + window, layer_window or sinks + window)
        for window in windows
    ]
    return tuple(HeadWindow(kv_of_head.count(kv_head), tokens) for kv_head, tokens in enumerate(held))
