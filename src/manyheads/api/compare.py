"""`manyheads.compare`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from manyheads.api.edited import Edited
from manyheads.api.result import Result
from manyheads.data.corpus import Corpus, DataOptions, read_corpus
from manyheads.errors import ManyheadsError
from manyheads.evaluation.profile import Profile, profile
from manyheads.evaluation.quality import Quality, held_out_tokens, measure_quality, record_passes
from manyheads.evaluation.speed import decode_speed, prefill_speed
from manyheads.evaluation.task import Task
from manyheads.files.records import Columns
from manyheads.models.hooks.replay import Replay
from manyheads.models.kinds import Kind
from manyheads.models.loading import LoadOptions
from manyheads.models.model import HookedModel
from manyheads.models.opening import ModelSource, open_model
from manyheads.report.profiles import profile_rows
from manyheads.report.tables import html_table

_CONTEXT = 256


@dataclass(frozen=True, kw_only=True)
class ComparedModel(Profile):
    model: str
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None


@dataclass(frozen=True)
class Comparison(Result):
    """Agreement and divergence are against the first model."""

    models: list[ComparedModel]
    tokens: int
    notes: list[str]

    def _repr_html_(self) -> str:
        rows = profile_rows([vars(model) for model in self.models])
        return html_table(["", *(model.model for model in self.models)], rows, self.notes)

    def _fields(self) -> dict[str, Any]:
        return {"models": [vars(model) for model in self.models], "tokens": self.tokens, "notes": self.notes}


def compare(
    model: ModelSource | Edited,
    *others: ModelSource | Edited,
    tokenizer: Any = None,
    data: Any = None,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    label_column: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Comparison:
    """Put models side by side on the same text: quality, size, cache and measured speed."""
    if not others:
        raise ManyheadsError("compare takes two models or more")
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context)
    load_options = LoadOptions(device, dtype, trust_remote_code)
    notes: list[str] = []

    def open_source(source: ModelSource | Edited) -> Any:
        if isinstance(source, Edited):
            return open_model(source.model, source.tokenizer or tokenizer, load_options)
        return open_model(source, tokenizer, load_options)

    with open_source(model) as first:
        task = _scorable(first)
        corpus = read_corpus(first, data_options, tokens=2 * held_out_tokens(first), context=_CONTEXT)
        reference = record_passes(task, task.with_targets(corpus.examples, seed))
        models = [_compared(first, measure_quality(None, reference), corpus)]
        for source in others:
            with open_source(source) as other:
                models.append(_compared(other, _quality(other, reference, corpus, seed, notes), corpus))
    return Comparison(models, corpus.tokens, notes)


def _scorable(hooked: HookedModel) -> Task:
    task = Task(hooked)
    if hooked.kind != Kind.FEATURES:
        task.require_scorable("compare")
    return task


def _quality(
    other: HookedModel, reference: Sequence[Replay], corpus: Corpus, seed: int, notes: list[str]
) -> Quality:
    first = reference[0].hooked
    task = _scorable(other)
    same_width = other.output_width == first.output_width
    if other.kind != first.kind or not (same_width or other.kind in (Kind.CAUSAL, Kind.MASKED)):
        raise ManyheadsError(
            f"{first.name} ({first.kind}, {first.output_width} outputs) and {other.name} ({other.kind}, "
            f"{other.output_width} outputs) do different tasks; compare models of one task"
        )
    if corpus.context > other.context:
        raise ManyheadsError(
            f"{other.name} takes at most {other.context} tokens; pass --context {other.context}"
        )
    if same_width and other.tokenizer.get_vocab() == first.tokenizer.get_vocab():
        return measure_quality(task, reference)
    notes.append(
        f"{other.name} has another vocabulary than {first.name}, so their perplexities count different tokens, and "
        "agreement and divergence cannot be measured."
    )
    rows = [
        {"text": first.tokenizer.decode(example.ids, skip_special_tokens=True), "label": example.label}
        for example in corpus.examples
    ]
    retokenized = read_corpus(other, DataOptions(rows), tokens=8 * corpus.tokens, context=corpus.context)
    quality = measure_quality(None, record_passes(task, task.with_targets(retokenized.examples, seed)))
    return replace(quality, agreement=None, divergence=None)


def _compared(hooked: HookedModel, quality: Quality, corpus: Corpus) -> ComparedModel:
    return ComparedModel(
        **vars(profile(hooked, quality)),
        model=hooked.name,
        prefill_tokens_per_second=prefill_speed(hooked, corpus.context),
        decode_tokens_per_second=decode_speed(hooked, corpus.context),
    )
