"""`manyheads.mask`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from manyheads.analysis.outputs import head_outputs
from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.errors import ManyheadsError
from manyheads.heads import parse_heads, require_known
from manyheads.models.discovery import find_layers
from manyheads.models.hooks.sites import ablated
from manyheads.models.loading import LoadOptions
from manyheads.models.opening import open_model, unwrap

_TOKENS, _CONTEXT = 2048, 128


@contextmanager
def mask(
    model: Any,
    heads: str | Iterable[str],
    *,
    ablation: Literal["zero", "mean"] = "zero",
    tokenizer: Any = None,
    data: Any = None,
) -> Iterator[None]:
    """Switch heads off for as long as the context lasts, as `head_mask` used to.

    With `ablation="mean"` each head gives its mean output over `data`, or over the built-in prose, instead of zero.
    """
    if ablation not in ("zero", "mean"):
        raise ManyheadsError(f"ablation is 'zero' or 'mean', not {ablation!r}")
    if ablation == "zero" and data is not None:
        raise ManyheadsError(
            "data is the text that means are taken over; add ablation='mean', or leave it out"
        )
    chosen, layers = parse_heads(heads), find_layers(unwrap(model))
    require_known(chosen, [head for layer in layers for head in layer.heads])
    means = None
    if ablation == "mean":
        with open_model(model, tokenizer, LoadOptions()) as hooked:
            corpus = read_corpus(hooked, DataOptions(data), tokens=_TOKENS, context=_CONTEXT)
            layers, means = hooked.layers, head_outputs(hooked, hooked.batches(corpus.examples)).means
    with ablated(layers, chosen, means):
        yield
