"""What the user asked of an edit, and the text that this comes to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from os import PathLike
from typing import Any

from manyheads.data.corpus import Corpus, DataOptions, passage_length, read_corpus
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.documents import as_documents, shortfall_notes
from manyheads.evaluation.quality import held_out_tokens
from manyheads.evaluation.task import Task
from manyheads.models.batch import Example
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.units import parse_count

DEFAULT_TOKENS = 16384
DEFAULT_CONTEXT = 256
_EMBEDDING_TOKENS = 65536  # a whole sentence gives it only one example


@dataclass(frozen=True)
class Request:
    command: str
    settings: dict[str, Any]  # the verb's own arguments, as the record will hold them
    data_options: DataOptions
    seed: int
    resume: str | PathLike[str] | None  # the journal's folder
    max_drop: float | None = None
    prompts: Any = None  # the user's own task: a file, or its rows

    @property
    def tokens(self) -> int:
        return parse_count(self.data_options.tokens or DEFAULT_TOKENS, "--tokens")


@dataclass(frozen=True)
class Text:
    corpus: Corpus  # to calibrate on, and held out for the report
    own_tokens: int = 0  # that a causal model writes for its own calibration
    long_context: int | None = None  # the length that the model is made for, if there is one
    validation: Sequence[Example] = ()  # what --max-drop chooses by


def read_text(
    request: Request,
    hooked: HookedModel,
    *,
    calibrates: bool = True,
    gradient_steps: bool = False,
    teacher: HookedModel | None = None,
    tokens: int = DEFAULT_TOKENS,
    long_context: int | None = None,
) -> Text:
    """The user's text. Without any, a causal model writes its own, and the built-in prose is the held-out text."""
    if calibrates:
        _require_calibration(request, hooked)
    parts = 2 if request.max_drop else 1
    wanted = parts * max(held_out_tokens(hooked), long_context or 0)
    # Speech comes with the intact model's own transcript.
    reader = teacher if teacher and hooked.medium == Medium.SOUND else hooked
    # Whole passages are set aside, so a document needs one to spare.
    spare = passage_length(hooked, request.data_options, DEFAULT_CONTEXT, maps=False) if long_context else 0
    # Only a fit has whole passages in one pass. `window` reads its documents through the cache.
    maps = calibrates and (gradient_steps or not long_context)
    corpus = _corpus(reader, request.data_options, tokens, wanted + spare, maps=maps)
    if long_context and not corpus.held_out and len(corpus.examples) == 1:
        corpus = _with_end_held_out(corpus)

    held_out = corpus.held_out
    if long_context and held_out:
        documents = as_documents(Tokenizing(hooked), held_out, long_context, parts)
        held_out = documents[: max(parts, wanted // long_context)]
    validation: list[Example] = []
    if request.max_drop:
        held_out, validation = _dealt(hooked, held_out)
        _require_validation(validation, long_context)
    notes = shortfall_notes(held_out, long_context) if long_context else []
    if corpus.examples and not held_out:
        notes = ["The data is too short to keep any out of the fitting, so quality was not measured."]

    own_tokens = request.tokens
    if corpus.examples:
        # Gradient steps on the user's text alone would forget every other kind.
        own_tokens = corpus.tokens if gradient_steps else 0
    return Text(
        replace(corpus, held_out=held_out, notes=corpus.notes + notes), own_tokens, long_context, validation
    )


def _corpus(
    hooked: HookedModel, data_options: DataOptions, tokens: int, held_out: int, *, maps: bool
) -> Corpus:
    if hooked.tokenizer is None or (hooked.kind != Kind.FEATURES and Task(hooked).unscorable):
        return Corpus([], [], 0)
    if data_options.data is not None:
        tokens = max(tokens, _EMBEDDING_TOKENS) if hooked.embeds_text else tokens
        return read_corpus(
            hooked, data_options, tokens=tokens, context=DEFAULT_CONTEXT, held_out=held_out, maps=maps
        )
    if hooked.kind not in LANGUAGE_MODELS or hooked.medium != Medium.TEXT:
        return Corpus([], [], 0)
    context = passage_length(hooked, data_options, DEFAULT_CONTEXT, maps=maps)
    prose = read_corpus(hooked, DataOptions(), tokens=max(held_out, context), context=context, maps=maps)
    return Corpus([], prose.examples, prose.context)


def _with_end_held_out(corpus: Corpus) -> Corpus:
    """Data that is shorter than a long context is one passage, whose last fifth then serves the report."""
    ids = corpus.examples[0].ids
    cut = len(ids) - len(ids) // 5
    return replace(corpus, examples=[Example(ids[:cut])], held_out=[Example(ids[cut:])])


def _dealt(hooked: HookedModel, examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Two halves, dealt in turn, since data is often sorted. The two texts of a rated pair stay together."""
    if len(examples) == 1 and hooked.kind in (Kind.CAUSAL, Kind.MASKED):
        examples = as_documents(Tokenizing(hooked), examples, len(examples[0]), 2)
    rows = [list(row) for _, row in groupby(examples, lambda example: example.rating or id(example))]
    return list(chain(*rows[::2])), list(chain(*rows[1::2]))


def _require_validation(validation: Sequence[Example], long_context: int | None) -> None:
    if not validation:
        raise ManyheadsError(
            "--max-drop needs text to keep out of the fitting, and the data is too short; give more"
        )
    if long_context and len(validation[0]) < long_context // 2:
        raise ManyheadsError(
            f"--max-drop must measure the loss at {long_context:,} tokens, and there are only {len(validation[0]):,} "
            f"to measure it on; give --data of {10 * long_context:,} tokens or more, or use --cache"
        )


def _require_calibration(request: Request, hooked: HookedModel) -> None:
    if hooked.kind != Kind.FEATURES:
        Task(hooked).require_scorable(request.command)
    if request.data_options.data is None and hooked.kind != Kind.CAUSAL:
        raise ManyheadsError(
            f"{request.command} needs {hooked.medium} like the {hooked.medium} that this {hooked.kind} will see; "
            "give it with --data"
        )
