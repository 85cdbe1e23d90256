"""The documents that windows are chosen on: calibration text at the full context, with things to recall in it."""

import math

import torch

from manyheads.data.corpus import Corpus
from manyheads.data.probes.recall import RecallDocument, recall_documents
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.calibration.own_text import own_text
from manyheads.edit.journal import Journal, Tensors
from manyheads.edit.settings import FitSettings
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel

_TOKENS_PER_NEEDLE = 64
_TOKENS_PER_QUOTE = 512


def calibration_documents(
    hooked: HookedModel,
    corpus: Corpus,
    *,
    tokens: int,
    context: int,
    seed: int,
    settings: WindowSettings,
    journal: Journal,
) -> list[RecallDocument]:
    """`tokens` is the budget of calibration text, which sets the number of documents."""
    tokenizing = Tokenizing(hooked)
    count = min(max(settings.fewest_documents, tokens // context), settings.most_documents)
    text = list(corpus.examples)

    # Text that came round twice within a document could be copied, which would overrate the heads that copy.
    if corpus.tokens < context:
        piece = min(context, settings.sampled_length)
        pieces = math.ceil(max(context, min(tokens, settings.sampled_tokens)) / piece)

        def sample() -> Tensors:
            written = own_text(tokenizing, text, pieces * piece, piece, seed, FitSettings())
            return {"ids": torch.tensor([token for ids in written for token in ids])}

        text.append(Example(journal.remember("sampled", sample)["ids"].tolist()))

    return recall_documents(
        tokenizing,
        text,
        count,
        context,
        purpose="fitting",
        seed=seed,
        needles=min(settings.needles, max(1, context // _TOKENS_PER_NEEDLE)),
        quotes=min(settings.quotes, max(1, context // _TOKENS_PER_QUOTE)),
    )
