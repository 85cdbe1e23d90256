"""What the user asked of an edit, and the text that this comes to."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

from manyheads.data.corpus import Corpus, DataOptions, passage_length, read_corpus
from manyheads.errors import ManyheadsError
from manyheads.evaluation.quality import held_out_tokens
from manyheads.evaluation.task import Task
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

    @property
    def tokens(self) -> int:
        return parse_count(self.data_options.tokens or DEFAULT_TOKENS, "--tokens")


@dataclass(frozen=True)
class Text:
    corpus: Corpus  # to calibrate on, and held out for the report
    own_tokens: int = 0  # that a causal model writes for its own calibration
    long_context: int | None = None  # the length that the edit is made for, if there is one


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
    if hooked.tokenizer is None or (hooked.kind != Kind.FEATURES and Task(hooked).unscorable):
        corpus = Corpus([], [], 0)
    elif request.data_options.data is None:
        corpus = _built_in_corpus(hooked, request.data_options)
    else:
        # Speech comes with the intact model's own transcript.
        reader = teacher if teacher and hooked.medium == Medium.SOUND else hooked
        corpus = read_corpus(
            reader,
            request.data_options,
            tokens=max(tokens, _EMBEDDING_TOKENS) if hooked.embeds_text else tokens,
            context=DEFAULT_CONTEXT,
            held_out=held_out_tokens(hooked),
        )
        if not corpus.held_out:
            corpus.notes.append(
                "The data is too short to keep any out of the fitting, so quality was not measured."
            )
    own_tokens = request.tokens
    if corpus.examples:
        # Gradient steps on the user's text alone would forget every other kind.
        own_tokens = corpus.tokens if gradient_steps else 0
    return Text(corpus, own_tokens, long_context)


def _require_calibration(request: Request, hooked: HookedModel) -> None:
    if hooked.kind != Kind.FEATURES:
        Task(hooked).require_scorable(request.command)
    if request.data_options.data is None and hooked.kind != Kind.CAUSAL:
        raise ManyheadsError(
            f"{request.command} needs {hooked.medium} like the {hooked.medium} that this {hooked.kind} will see; "
            "give it with --data"
        )


def _built_in_corpus(hooked: HookedModel, data_options: DataOptions) -> Corpus:
    if hooked.kind not in LANGUAGE_MODELS or hooked.medium != Medium.TEXT:
        return Corpus([], [], 0)
    context = passage_length(hooked, data_options, DEFAULT_CONTEXT)
    prose = read_corpus(hooked, DataOptions(), tokens=max(held_out_tokens(hooked), context), context=context)
    return Corpus([], prose.examples, prose.context)
