"""Whole attention maps for the few texts that the page shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from manyheads.analysis.reduction import PatternView, observe
from manyheads.data.tokenizing import Encoded, Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.models.batch import Example
from manyheads.models.generation import own_targets
from manyheads.models.kinds import Kind
from manyheads.units import format_bytes

_MOST_TOKENS = 2048
_MOST_BYTES = 256 * 2**20

_DEFAULT_TEXTS = (
    "When Clara and Daniel reached the harbour, Daniel handed the tickets to Clara.",
    "The keeper fed the zebu, the okapi and the kea. Next day she fed the zebu, the okapi and the kea.",
    "The bridge that the engineers (two of them Dutch) built last year has lost its roof.",
)


@dataclass(frozen=True)
class ShownText:
    """A text that is ready to be shown."""

    text: str
    example: Example
    tokens: list[str]
    decoder_tokens: list[str] | None
    predicted_tokens: list[str] | None = None  # what the decoder predicts at each of its tokens
    media: dict[str, Any] | None = None  # for an image or a recording, what the page draws it from
    # Where heads rest, among the tokens and among the decoder's. The reader can hide these keys.
    sinks: Sequence[int] = (0,)
    decoder_sinks: Sequence[int] = (0,)

    def sinks_of(self, stack: str) -> Sequence[int]:
        return self.decoder_sinks if stack in ("dec", "text") else self.sinks


def prepare_texts(
    tokenizing: Tokenizing, texts: Sequence[str] | None, targets: Sequence[str] | None
) -> list[ShownText]:
    """Tokenize the texts and hold them to the page's limits, before any long work."""
    hooked = tokenizing.hooked
    if targets and not hooked.has_decoder:
        raise ManyheadsError("--target is a decoder's text, and this model is not an encoder-decoder")
    if targets and len(targets) != len(texts or ()):
        raise ManyheadsError(f"give one --target for each --text, not {len(targets)} for {len(texts or ())}")
    if texts is None:
        sources = [_within_context(tokenizing, text) for text in _DEFAULT_TEXTS]
    else:
        sources = [_encoded(tokenizing, text, "--text") for text in texts]
    outputs: Sequence[str | None] = targets or [None for _ in sources]
    shown_texts = [
        _shown_text(tokenizing, source, target) for source, target in zip(sources, outputs, strict=True)
    ]
    size = 0
    for shown in shown_texts:
        for layer in hooked.layers:
            queries = shown.decoder_tokens if layer.in_decoder else shown.tokens
            keys = shown.decoder_tokens if layer.stack == "dec" else shown.tokens
            size += len(layer.head_ids) * len(queries or ()) * len(keys or ())
    if size > _MOST_BYTES:
        raise ManyheadsError(
            f"the maps of these texts would take {format_bytes(size)}, past the page's limit of "
            f"{format_bytes(_MOST_BYTES)}; show less with --text, and measure long text with --data"
        )
    return shown_texts


def attention_maps(tokenizing: Tokenizing, shown: ShownText) -> dict[str, NDArray[np.uint8]]:
    """Each layer's [heads, query, key] by its name."""
    maps = {}

    def keep(view: PatternView) -> None:
        maps[view.layer.name] = stored_levels(view.pattern[0])

    observe(tokenizing.hooked, tokenizing.hooked.batches([shown.example]), "Shown text", keep)
    return maps


def stored_levels(pattern: torch.Tensor) -> NDArray[np.uint8]:
    """`255 * sqrt(weight)`, which keeps small weights apart."""
    return (pattern.sqrt() * 255).round().to(torch.uint8).cpu().numpy()


def sink_positions(tokenizer: Any, ids: Sequence[int], *, causal: bool) -> list[int]:
    """The special tokens that stand for no word, and in causal attention the first token, whatever it is."""
    added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
    special = {*tokenizer.all_special_ids, *added} - {tokenizer.unk_token_id, tokenizer.mask_token_id}
    special.add(tokenizer.eos_token_id)  # which may be the unknown token too
    return [place for place, token in enumerate(ids) if token in special or (causal and not place)]


def _within_context(tokenizing: Tokenizing, text: str) -> Encoded:
    while len(tokenizing.encode(text).ids) > tokenizing.hooked.context:
        text = text[:-1]
    return tokenizing.encode(text)


def _encoded(tokenizing: Tokenizing, text: str, flag: str) -> Encoded:
    if not text.strip() or not tokenizing.token_ids(text):
        raise ManyheadsError(f"{flag} is empty; give a sentence, or leave it out")
    encoded = tokenizing.encode(text)
    limit = min(_MOST_TOKENS, tokenizing.hooked.context)
    if len(encoded.ids) > limit:
        whose = "the page's" if limit == _MOST_TOKENS else "this model's"
        raise ManyheadsError(
            f"{flag} has {len(encoded.ids):,} tokens, past {whose} limit of {limit:,}; shorten it, and measure "
            "long text with --data"
        )
    return encoded


def _shown_text(tokenizing: Tokenizing, source: Encoded, target: str | None) -> ShownText:
    hooked = tokenizing.hooked
    tokens = tokenizing.labels(source)
    sinks = sink_positions(tokenizing.tokenizer, source.ids, causal=hooked.layers[0].causal)
    if not hooked.has_decoder:
        return ShownText(source.text, source.example, tokens, None, sinks=sinks)
    start = hooked.decoder_start_id
    if target is None and hooked.kind == Kind.SEQ2SEQ:
        written = own_targets(hooked, [source.example])[0].targets or []
        target = tokenizing.tokenizer.decode(written, skip_special_tokens=True)
        output = _within_context(tokenizing, target)
    else:
        output = source if target is None else _encoded(tokenizing, target, "--target")
    # The decoder reads its text behind a start token, and so never reads the end token.
    kept = min(len(output.ids) - len(tokenizing.probe_specials[1]), hooked.context - 1)
    labels = tokenizing.labels(output)
    read = [tokenizing.tokenizer.decode([start]), *labels[:kept]]
    predicted = [*labels, tokenizing.tokenizer.eos_token or ""][: kept + 1]
    decoder_ids = [start, *output.ids[:kept]]
    decoder_sinks = sink_positions(tokenizing.tokenizer, decoder_ids, causal=True)
    example = Example(source.ids, decoder_ids=decoder_ids)
    return ShownText(source.text, example, tokens, read, predicted, None, sinks, decoder_sinks)
