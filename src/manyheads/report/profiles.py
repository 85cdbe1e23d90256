"""Models' figures side by side, as rows of text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from manyheads.units import format_bytes

_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "heads": ("Heads", "{:,}".format),
    "kv_heads": ("KV heads", "{:,}".format),
    "parameters": ("Parameters", "{:,}".format),
    "cache_bytes_per_token": ("Cache a token", format_bytes),
    "cross_cache_bytes_per_token": ("Cache a source token", format_bytes),
    "perplexity": ("Perplexity", "{:,.2f}".format),
    "copying": ("Copying", "{:.1%}".format),
    "accuracy": ("Accuracy", "{:.1%}".format),
    "agreement": ("Agreement", "{:.1%}".format),
    "divergence": ("Divergence (nats)", "{:.3f}".format),
    "prefill_tokens_per_second": ("Prefill (tokens/s)", "{:,.0f}".format),
    "decode_tokens_per_second": ("Decode (tokens/s)", "{:,.1f}".format),
}


def profile_rows(profiles: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """One row for each figure that some model has: its title, then a cell a model."""
    return [
        [title, *("-" if profile.get(key) is None else show(profile[key]) for profile in profiles)]
        for key, (title, show) in _ROWS.items()
        if any(profile.get(key) for profile in profiles)
    ]
