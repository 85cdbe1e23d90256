"""`manyheads.mask`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from manyheads.analysis.outputs import head_outputs
from manyheads.data.corpus import TextRequest, read_corpus
from manyheads.errors import ManyheadsError
from manyheads.models.discovery import find_layers
from manyheads.models.gates import ablated
from manyheads.models.loading import Loading
from manyheads.models.opening import opened, unwrap
from manyheads.shapes.ids import parse_heads, require_known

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
        with opened(model, tokenizer, Loading()) as subject:
            corpus = read_corpus(subject, TextRequest(data), tokens=_TOKENS, context=_CONTEXT)
            layers, means = subject.layers, head_outputs(subject, subject.batches(corpus.examples)).means
    with ablated(layers, chosen, means):
        yield
