"""`manyheads.compare`."""

from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING, Any

from manyheads.analysis.changes import WORKLOAD_TOKENS, HeadChange, HeadComparer
from manyheads.api.edited import Edited
from manyheads.api.result import Result, require_plottable
from manyheads.data.corpus import Corpus, DataOptions, passage_length, read_corpus
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.abilities.items import FULL_REPORT_TOKENS, ReportSize, make_items
from manyheads.evaluation.abilities.scores import ability_notes, ability_warnings
from manyheads.evaluation.documents import as_documents, shortfall_notes, windowed_context
from manyheads.evaluation.estimate import announce_estimate, scoring_bytes
from manyheads.evaluation.own_task import read_task
from manyheads.evaluation.profile import Profile
from manyheads.evaluation.quality import held_out_tokens
from manyheads.evaluation.scorer import Scorer
from manyheads.evaluation.speed import speeds
from manyheads.evaluation.task import Task
from manyheads.files.config import is_adapter, read_config
from manyheads.files.text.records import Columns
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model, unwrap
from manyheads.models.batch import Example
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.plan import read_record
from manyheads.report.profiles import figure_titles, profile_rows, sample_rows, task_columns
from manyheads.report.summaries.blocks import summary_html
from manyheads.report.summaries.changes import changes_summary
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
    heads: list[HeadChange] | None = None  # if they were asked for

    def _repr_html_(self) -> str:
        names = [model.model for model in self.models]
        profiles = [vars(model) for model in self.models]
        figures = html_table(["", *names], profile_rows(profiles), [*self.warnings, *self.notes])
        figures += summary_html(changes_summary(self._fields()["heads"] or []))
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
        return [{key: figures[key] for key in keys} | task_columns(figures) for figures in profiles]

    def _fields(self) -> dict[str, Any]:
        models = [vars(model) for model in self.models]
        heads = None if self.heads is None else [asdict(head) for head in self.heads]
        return {
            "models": models,
            "heads": heads,
            "tokens": self.tokens,
            "notes": self.notes,
            "warnings": self.warnings,
        }


def compare(
    model: ModelSource | Edited,
    *others: ModelSource | Edited,
    tokenizer: Any = None,
    prompts: Any = None,
    heads: bool = False,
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

    Where one has windows, the text is as long as they were chosen for. `prompts` is your own task, as a file or as
    rows. `heads` also says what changed in each head. `revision` applies to the first model only.
    """
    if not others:
        raise ManyheadsError("compare takes two models or more")
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    own_task = read_task(prompts, data_options)
    report_tokens = 2 * FULL_REPORT_TOKENS if tokens is None else parse_count(tokens, "--tokens")

    def open_source(source: ModelSource | Edited, revision: str | None = None) -> Any:
        load_options = LoadOptions(device, dtype, trust_remote_code, revision)
        if isinstance(source, Edited):
            return open_model(source.model, source.tokenizer or tokenizer, load_options, full_precision=False)
        return open_model(source, tokenizer, load_options, full_precision=False)

    with open_source(model, revision) as first:
        _require_scorable(first)
        records = map(_record, (first.model, *others)) if first.kind == Kind.CAUSAL else ()
        made_for = max(filter(None, map(windowed_context, records)), default=0)
        corpus = _text(first, data_options, made_for)
        size = ReportSize(report_tokens, corpus.context, seed, corpus.context if made_for else None)
        # The abilities are about half as much work as their budget of tokens, and read one long text at least.
        ability_tokens = max(report_tokens / 2, 2 * corpus.context) if first.kind == Kind.CAUSAL else 0
        workload = (1 + len(others)) * (corpus.tokens + ability_tokens + heads * WORKLOAD_TOKENS)
        announce_estimate(
            first,
            workload,
            corpus.context,
            "lower --tokens or --context",
            scoring_bytes(first, corpus.context),
        )
        scorer = Scorer.of(first, corpus.examples, size, own_task)
        reference = scorer.score(first, is_reference=True)
        models = [_timed(first, reference.profile, corpus.context)]
        notes = [*first.notes, *corpus.notes, *ability_notes(reference.abilities)]
        notes += dict.fromkeys(note for prompt in own_task for note in prompt.notes)
        warnings = []
        comparer = HeadComparer(first, corpus.examples, seed) if heads else None
        changes: list[HeadChange] = []

        for source in others:
            with open_source(source) as other:
                _require_comparable(first, other, corpus.context)
                notes += other.notes
                if comparer:
                    changes += comparer.changes(other)
                # Another vocabulary, or a shorter context, gives other items, whose scores cannot be paired.
                if not _same_vocabulary(first, other):
                    notes.append(_OTHER_VOCABULARY.format(other=other.name, first=first.name))
                    own = Scorer.of(other, _retokenized(corpus, first, other), size, own_task)
                    unmeasured: dict[str, Any] = dict.fromkeys(("agreement", "divergence", "similarity"))
                    figures = replace(own.score(other, is_reference=True).profile, **unmeasured)
                elif scorer.items and scorer.items.contexts["long"] > other.context:
                    figures = (
                        replace(scorer, items=make_items(other, corpus.examples, size)).score(other).profile
                    )
                else:
                    scored = scorer.score(other, reference)
                    figures = scored.profile
                    fallen = ability_warnings(reference.abilities, scored.abilities)
                    warnings += [f"{other.name}: {text}" for text in fallen]
                models.append(_timed(other, figures, corpus.context))
    notes += comparer.notes if comparer else []
    return Comparison(models, corpus.tokens, notes, warnings, changes if heads else None)


def _record(source: ModelSource | Edited) -> dict[str, Any] | None:
    """A model's record, without loading its weights."""
    if isinstance(source, str | PathLike):
        config = read_config(source)
        return read_record(read_config(config["base_model_name_or_path"]) if is_adapter(config) else config)
    return read_record(unwrap(source.model if isinstance(source, Edited) else source).config)


def _text(first: HookedModel, data_options: DataOptions, made_for: int) -> Corpus:
    """`made_for` is the context that a model's windows were chosen for, or 0."""
    tokens = parse_count(data_options.tokens or 2 * held_out_tokens(first), "--tokens")
    if first.kind != Kind.CAUSAL:
        return read_corpus(first, data_options, tokens=tokens, context=_CONTEXT)
    # A causal model reads through its cache, and makes no attention maps.
    context = passage_length(first, data_options, made_for or _CONTEXT, maps=False)
    if not made_for and data_options.context is None:
        return read_corpus(first, data_options, tokens=tokens, context=context, maps=False)
    data_options = replace(data_options, tokens=max(tokens, context))
    corpus = read_corpus(first, data_options, tokens=tokens, context=context, maps=False)
    text = as_documents(Tokenizing(first), corpus.examples, context) if made_for else corpus.examples
    return replace(corpus, examples=text, notes=corpus.notes + shortfall_notes(text, context))


def _require_scorable(hooked: HookedModel) -> None:
    if hooked.kind != Kind.FEATURES:
        Task(hooked).require_scorable("compare")


def _require_comparable(first: HookedModel, other: HookedModel, context: int) -> None:
    _require_scorable(other)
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


def _retokenized(corpus: Corpus, first: HookedModel, other: HookedModel) -> list[Example]:
    rows = [
        {"text": first.tokenizer.decode(example.ids, skip_special_tokens=True), "label": example.label}
        for example in corpus.examples
    ]
    return read_corpus(
        other, DataOptions(rows), tokens=8 * corpus.tokens, context=corpus.context, maps=False
    ).examples


def _timed(hooked: HookedModel, figures: Profile, context: int) -> ComparedModel:
    prefill, decode = speeds(hooked, context)
    return ComparedModel(
        **vars(figures), model=hooked.name, prefill_tokens_per_second=prefill, decode_tokens_per_second=decode
    )
