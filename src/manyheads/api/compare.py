"""`manyheads.compare`."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from manyheads.api.edited import Edited
from manyheads.api.result import Result, require_plottable
from manyheads.data.corpus import Corpus, DataOptions, read_corpus
from manyheads.errors import ManyheadsError
from manyheads.evaluation.abilities.exam import FULL_EXAM_TOKENS, Exam, prepare_exam
from manyheads.evaluation.abilities.scores import ability_notes, ability_warnings, take_exam
from manyheads.evaluation.estimate import announce_estimate
from manyheads.evaluation.profile import Profile, profile
from manyheads.evaluation.quality import Quality, held_out_tokens, measure_quality, record_passes
from manyheads.evaluation.speed import decode_speed, prefill_speed
from manyheads.evaluation.task import Task
from manyheads.files.text.records import Columns
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.report.profiles import figure_titles, profile_rows, sample_rows
from manyheads.report.tables import html_table
from manyheads.units import parse_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONTEXT = 256
_PLOTTED = (
    "perplexity",
    "accuracy",
    "word_error_rate",
    "spearman",
    "similarity",
    "needles",
    "facts",
    "cache_bytes_per_token",
    "parameters",
    "prefill_tokens_per_second",
)
_MOST_PANELS = 4
_OTHER_VOCABULARY = (
    "{other} has another vocabulary than {first}, so their perplexities count different tokens, and agreement and "
    "divergence cannot be measured."
)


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
    warnings: list[str] = field(default_factory=list)

    def _repr_html_(self) -> str:
        names = [model.model for model in self.models]
        profiles = [vars(model) for model in self.models]
        figures = html_table(["", *names], profile_rows(profiles), [*self.warnings, *self.notes])
        samples = sample_rows(profiles)
        return figures + html_table(["Prompt", *names], samples) if samples else figures

    def plot(self, *what: str) -> "Figure":
        """Bars for these JSON keys, a panel each. By default they show quality, size and speed."""
        from manyheads.report.plots.comparison import comparison_plot  # matplotlib is slow to import

        profiles = [vars(model) for model in self.models]
        titles = figure_titles(profiles)
        for key in what:
            require_plottable(key, titles)
        keys = what or [key for key in _PLOTTED if key in titles][:_MOST_PANELS]
        return comparison_plot(profiles, {key: titles[key] for key in keys})

    def _rows(self) -> list[dict[str, Any]]:
        profiles = [vars(model) for model in self.models]
        keys = ["model", *figure_titles(profiles)]
        return [{key: figures[key] for key in keys} for figures in profiles]

    def _fields(self) -> dict[str, Any]:
        models = [vars(model) for model in self.models]
        return {"models": models, "tokens": self.tokens, "notes": self.notes, "warnings": self.warnings}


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
    encoding: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Comparison:
    """Put models side by side on the same text: quality, abilities, size, cache and measured speed.

    `revision` applies to the first model only.
    """
    if not others:
        raise ManyheadsError("compare takes two models or more")
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    exam_tokens = 2 * FULL_EXAM_TOKENS if tokens is None else parse_count(tokens, "--tokens")

    def open_source(source: ModelSource | Edited, revision: str | None = None) -> Any:
        load_options = LoadOptions(device, dtype, trust_remote_code, revision)
        if isinstance(source, Edited):
            return open_model(source.model, source.tokenizer or tokenizer, load_options)
        return open_model(source, tokenizer, load_options)

    def exam_for(hooked: HookedModel, corpus: Corpus) -> Exam | None:
        return prepare_exam(hooked, corpus.examples, tokens=exam_tokens, context=corpus.context, seed=seed)

    with open_source(model, revision) as first:
        task = _scorable(first)
        corpus = read_corpus(first, data_options, tokens=2 * held_out_tokens(first), context=_CONTEXT)
        # An exam is about half as much work as its budget of tokens.
        exam_workload = exam_tokens / 2 if first.kind == Kind.CAUSAL else 0
        workload = (1 + len(others)) * (corpus.tokens + exam_workload)
        announce_estimate(first, workload, corpus.context, "lower --tokens")
        reference = record_passes(task, task.with_targets(corpus.examples, seed))
        exam = exam_for(first, corpus)
        first_scores = take_exam(first, exam)
        first_profile = profile(first, measure_quality(None, reference), first_scores)
        models = [_timed(first, first_profile, corpus.context)]
        notes = [*first.notes, *corpus.notes, *ability_notes(first_scores)]
        warnings = []

        for source in others:
            with open_source(source) as other:
                _require_comparable(first, other, corpus.context)
                notes += other.notes
                if _same_vocabulary(first, other):
                    other_corpus = corpus
                    quality = measure_quality(Task(other), reference)
                else:
                    notes.append(_OTHER_VOCABULARY.format(other=other.name, first=first.name))
                    other_corpus = _retokenized(corpus, first, other)
                    quality = _quality_alone(other, other_corpus, seed)
                other_exam = exam_for(other, other_corpus)
                scores = take_exam(other, other_exam)
                # Another vocabulary, or a shorter context, gives other items, whose scores cannot be paired.
                paired_scores = first_scores if other_exam == exam else None
                warnings += [f"{other.name}: {text}" for text in ability_warnings(paired_scores, scores)]
                models.append(_timed(other, profile(other, quality, scores, paired_scores), corpus.context))
    return Comparison(models, corpus.tokens, notes, warnings)


def _scorable(hooked: HookedModel) -> Task:
    task = Task(hooked)
    if hooked.kind != Kind.FEATURES:
        task.require_scorable("compare")
    return task


def _require_comparable(first: HookedModel, other: HookedModel, context: int) -> None:
    _scorable(other)
    same_width = other.output_width == first.output_width
    if other.medium != first.medium or (first.medium != Medium.TEXT and not _same_inputs(first, other)):
        raise ManyheadsError(
            f"{first.name} and {other.name} take different inputs; compare a model with its own edits"
        )
    if other.kind != first.kind or not (same_width or other.kind in (Kind.CAUSAL, Kind.MASKED)):
        raise ManyheadsError(
            f"{first.name} ({first.kind}, {first.output_width} outputs) and {other.name} ({other.kind}, "
            f"{other.output_width} outputs) do different tasks; compare models of one task"
        )
    if other.medium == Medium.TEXT and context > other.context:
        raise ManyheadsError(
            f"{other.name} takes at most {other.context} tokens; pass --context {other.context}"
        )


def _same_inputs(first: HookedModel, other: HookedModel) -> bool:
    """Images and sound are prepared once, by the first model's processor."""
    first_settings, other_settings = (
        getattr(
            each.tokenizer, "image_processor", getattr(each.tokenizer, "feature_extractor", each.tokenizer)
        ).to_dict()
        for each in (first, other)
    )
    shared = first_settings.keys() & other_settings.keys()
    return other.vocabulary() == first.vocabulary() and all(
        first_settings[key] == other_settings[key] for key in shared
    )


def _same_vocabulary(first: HookedModel, other: HookedModel) -> bool:
    return other.output_width == first.output_width and other.vocabulary() == first.vocabulary()


def _retokenized(corpus: Corpus, first: HookedModel, other: HookedModel) -> Corpus:
    rows = [
        {"text": first.tokenizer.decode(example.ids, skip_special_tokens=True), "label": example.label}
        for example in corpus.examples
    ]
    return read_corpus(other, DataOptions(rows), tokens=8 * corpus.tokens, context=corpus.context)


def _quality_alone(hooked: HookedModel, corpus: Corpus, seed: int) -> Quality:
    task = Task(hooked)
    quality = measure_quality(None, record_passes(task, task.with_targets(corpus.examples, seed)))
    return replace(quality, agreement=None, divergence=None, similarity=None)


def _timed(hooked: HookedModel, figures: Profile, context: int) -> ComparedModel:
    return ComparedModel(
        **vars(figures),
        model=hooked.name,
        prefill_tokens_per_second=prefill_speed(hooked, context),
        decode_tokens_per_second=decode_speed(hooked, context),
    )
