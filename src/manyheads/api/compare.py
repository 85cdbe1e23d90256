"""`manyheads.compare`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from manyheads.api.edited import Edited
from manyheads.api.profile import Profile, profile
from manyheads.api.result import Result
from manyheads.data.corpus import Corpus, TextRequest, read_corpus
from manyheads.errors import ManyheadsError
from manyheads.files.records import Columns
from manyheads.models.kinds import Kind
from manyheads.models.loading import Loading
from manyheads.models.opening import ModelSource, opened
from manyheads.models.replay import Replay
from manyheads.models.subject import Subject
from manyheads.models.timing import decode_speed, prefill_speed
from manyheads.report.profiles import profile_rows
from manyheads.report.tables import html_table
from manyheads.tasks.quality import Quality, held_out_tokens, measure_quality, recorded
from manyheads.tasks.task import Task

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
        rows = profile_rows([vars(each) for each in self.models])
        return html_table(["", *(each.model for each in self.models)], rows, self.notes)

    def _fields(self) -> dict[str, Any]:
        return {"models": [vars(each) for each in self.models], "tokens": self.tokens, "notes": self.notes}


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
    request = TextRequest(data, Columns(column, pair_column, target_column, label_column), tokens, context)
    loading = Loading(device, dtype, trust_remote_code)
    notes: list[str] = []

    def open_model(source: ModelSource | Edited) -> Any:
        if isinstance(source, Edited):
            return opened(source.model, source.tokenizer or tokenizer, loading)
        return opened(source, tokenizer, loading)

    with open_model(model) as first:
        task = _scorable(first)
        corpus = read_corpus(first, request, tokens=2 * held_out_tokens(first), context=_CONTEXT)
        reference = recorded(task, task.posed(corpus.examples, seed))
        models = [_compared(first, measure_quality(None, reference), corpus)]
        for source in others:
            with open_model(source) as other:
                models.append(_compared(other, _quality(other, reference, corpus, seed, notes), corpus))
    return Comparison(models, corpus.tokens, notes)


def _scorable(subject: Subject) -> Task:
    task = Task(subject)
    if subject.kind != Kind.FEATURES:
        task.require_scorable("compare")
    return task


def _quality(
    other: Subject, reference: Sequence[Replay], corpus: Corpus, seed: int, notes: list[str]
) -> Quality:
    first, task = reference[0].subject, _scorable(other)
    if other.kind != first.kind or (
        other.output_width != first.output_width and other.kind not in (Kind.CAUSAL, Kind.MASKED)
    ):
        raise ManyheadsError(
            f"{first.name} ({first.kind}, {first.output_width} outputs) and {other.name} ({other.kind}, "
            f"{other.output_width} outputs) do different tasks; compare models of one task"
        )
    if corpus.context > other.context:
        raise ManyheadsError(
            f"{other.name} takes at most {other.context} tokens; pass --context {other.context}"
        )
    if (
        other.output_width == first.output_width
        and other.tokenizer.get_vocab() == first.tokenizer.get_vocab()
    ):
        return measure_quality(task, reference)
    notes.append(
        f"{other.name} has another vocabulary than {first.name}, so their perplexities count different tokens, and "
        "agreement and divergence cannot be measured."
    )
    rows = [
        {"text": first.tokenizer.decode(example.ids, skip_special_tokens=True), "label": example.label}
        for example in corpus.examples
    ]
    again = read_corpus(other, TextRequest(rows), tokens=8 * corpus.tokens, context=corpus.context)
    quality = measure_quality(None, recorded(task, task.posed(again.examples, seed)))
    return replace(quality, agreement=None, divergence=None)


def _compared(subject: Subject, quality: Quality, corpus: Corpus) -> ComparedModel:
    return ComparedModel(
        **vars(profile(subject, quality)),
        model=subject.name,
        prefill_tokens_per_second=prefill_speed(subject, corpus.context),
        decode_tokens_per_second=decode_speed(subject, corpus.context),
    )
