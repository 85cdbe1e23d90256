"""`manyheads.inspect`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.analysis.census import CensusOptions, take_census
from manyheads.analysis.importance.methods import require_method
from manyheads.analysis.shown import attention_maps, prepare_texts
from manyheads.analysis.survey import Inspection, LayerOutline
from manyheads.api.census import Census
from manyheads.api.trace import PromptSource, given_prompts
from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.data.prompts import tokenize_prompts
from manyheads.data.tokenizing import Tokenizing
from manyheads.files.coref import read_coref
from manyheads.files.records import Columns
from manyheads.files.treebank import read_treebank
from manyheads.models.loading import LoadOptions
from manyheads.models.opening import ModelSource, open_model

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
    treebank: str | PathLike[str] | None = None,
    coref: str | PathLike[str] | None = None,
    rank: str | Sequence[str] | None = None,
    prompts: PromptSource | None = None,
    bos: bool = True,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Census:
    """Measure every head's roles, importance and circuits.

    `text` is what the page shows, with `target` as the decoder's side in an encoder-decoder. `data` is what is
    measured, in place of the built-in prose; `treebank` and `coref` likewise replace the built-in probes of syntax
    and coreference. `rank` names further methods of importance, and `prompts` adds what `trace` measures.
    """
    data_options = DataOptions(
        data, Columns(column, pair_column, target_column, label_column), tokens, context
    )
    methods = _listed(rank) or ()
    for method in methods:
        require_method(method)
    sentences = None if treebank is None else list(read_treebank(Path(treebank)))
    pronouns = None if coref is None else list(read_coref(Path(coref)))
    task_prompts = None if prompts is None else given_prompts(prompts)
    with open_model(model, tokenizer, LoadOptions(device, dtype, trust_remote_code)) as hooked:
        tokenizing = Tokenizing(hooked, bos)
        showings = prepare_texts(tokenizing, _listed(text), _listed(target))
        corpus = read_corpus(hooked, data_options, tokens=_TOKENS, context=_CONTEXT)
        questions, notes = tokenize_prompts(tokenizing, task_prompts) if task_prompts else ([], [])
        measured = take_census(
            tokenizing, corpus.examples, seed, CensusOptions(sentences, pronouns, methods, questions)
        )
        measured.notes += notes
        inspection = Inspection(
            hooked.name,
            hooked.kind,
            hooked.model.config.to_dict(),
            [
                LayerOutline(each.name, each.stack, each.heads, each.kv_of_head, each.causal)
                for each in hooked.layers
            ],
            corpus.tokens,
            data is None,
            measured,
            [(showing, attention_maps(tokenizing, showing)) for showing in showings],
        )
    return Census(inspection)


def _listed(texts: str | Sequence[str] | None) -> Sequence[str] | None:
    return [texts] if isinstance(texts, str) else texts or None
