"""`manyheads.inspect`."""

from collections.abc import Sequence
from typing import Any

from manyheads.analysis.census import take_census
from manyheads.analysis.shown import attention_maps, prepare_texts
from manyheads.analysis.survey import LayerOutline, Survey
from manyheads.api.census import Census
from manyheads.data.corpus import TextRequest, read_corpus
from manyheads.data.tokenizing import Tokenizing
from manyheads.files.records import Columns
from manyheads.models.loading import Loading
from manyheads.models.opening import ModelSource, opened

_TOKENS, _CONTEXT = 2048, 128


def inspect(
    model: ModelSource,
    *,
    tokenizer: Any = None,
    text: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    data: Any = None,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    label_column: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    bos: bool = True,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Census:
    """Measure every head's roles and importance.

    `text` is what the page shows, with `target` as the decoder's side in an encoder-decoder. `data` is what is
    measured, in place of the built-in prose.
    """
    request = TextRequest(data, Columns(column, pair_column, target_column, label_column), tokens, context)
    with opened(model, tokenizer, Loading(device, dtype, trust_remote_code)) as subject:
        tokenizing = Tokenizing(subject, bos)
        showings = prepare_texts(tokenizing, _listed(text), _listed(target))
        corpus = read_corpus(subject, request, tokens=_TOKENS, context=_CONTEXT)
        survey = Survey(
            subject.name,
            subject.kind,
            subject.model.config.to_dict(),
            [
                LayerOutline(each.name, each.stack, each.heads, each.kv_of_head, each.causal)
                for each in subject.layers
            ],
            corpus.tokens,
            data is None,
            take_census(tokenizing, corpus.examples, seed),
            [(showing, attention_maps(tokenizing, showing)) for showing in showings],
        )
    return Census(survey)


def _listed(texts: str | Sequence[str] | None) -> Sequence[str] | None:
    return [texts] if isinstance(texts, str) else texts or None
