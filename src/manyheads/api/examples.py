"""`manyheads.examples` and its result."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from manyheads.analysis.examples.measured import measured_passages
from manyheads.analysis.inspection import Passage
from manyheads.api.result import Result
from manyheads.compute.onednn import fast_float32
from manyheads.data.corpus import DataOptions, read_corpus, stream_corpus
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.estimate import announce_estimate
from manyheads.evaluation.task import Task
from manyheads.files.text.records import Columns
from manyheads.heads import parse_head, require_known
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel
from manyheads.report.summaries.blocks import summary_html
from manyheads.report.summaries.examples import examples_summary, short_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONTEXT = 128
_MOST_BARS = 30
_PASSES = 4  # with the head and without it, and as much again to compare the two and read the patterns
_TOKENS_AHEAD = 2**18


@dataclass(frozen=True)
class HeadExample:
    text: str
    query: str  # the token that looks
    key: str  # the token that it looks at most, first tokens and separators aside
    attention: float
    effect: float | None
    promotes: list[str]
    suppresses: list[str]
    answer: str | None
    query_span: list[int]  # where in `text` the query starts and ends
    key_span: list[int]

    @classmethod
    def _of(cls, passage: Passage) -> "HeadExample":
        tokens = passage.tokens

        def span(index: int) -> list[int]:
            start = sum(map(len, tokens[:index]))
            return [start, start + len(tokens[index])]

        return cls(
            "".join(tokens),
            tokens[passage.query],
            tokens[passage.key],
            passage.attention,
            passage.effect,
            passage.promotes,
            passage.suppresses,
            passage.answer,
            span(passage.query),
            span(passage.key),
        )


@dataclass(repr=False)
class Examples(Result):
    """The passages where one head matters most, the largest effect first."""

    model: str
    head: str
    tokens: int  # how many were read
    examples: list[HeadExample]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<{len(self.examples)} examples of {self.head} in {self.model}>"

    def plot(self) -> "Figure":
        """A bar for the effect of each of the first examples."""
        from manyheads.report.plots.figures import draw_bars, new_figure

        shown = self.examples[:_MOST_BARS]
        figure, [axes] = new_figure(
            f"Where {self.head} matters in {self.model}", height=0.24 * len(shown) + 0.6
        )
        names = [short_label(asdict(example)) for example in shown]
        effects = [example.effect or 0 for example in shown]
        draw_bars(axes, names, effects, "Rise in the loss without the head (nats)")
        axes.set_ylabel("Query → key")
        return figure

    def _rows(self) -> list[dict[str, Any]]:
        return self._fields()["examples"]

    def _repr_html_(self) -> str:
        return summary_html(examples_summary(self._fields()))

    def _fields(self) -> dict[str, Any]:
        return asdict(self)


def examples(
    model: ModelSource,
    *,
    head: str,
    tokenizer: Any = None,
    top: int = 10,
    data: Any = None,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Examples:
    """Find the `top` places in `data` where replacing `head` by its mean raises the loss most.

    All of `data` is read, in flat memory, unless `tokens` asks for an even sample of it.
    """
    chosen = parse_head(head)
    if not isinstance(top, int) or top < 1:
        raise ManyheadsError(f"--top is a number of examples, 1 or more, not {top!r}")
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    with (
        open_model(model, tokenizer, LoadOptions(device, dtype, trust_remote_code, revision)) as hooked,
        fast_float32(hooked.model),
    ):
        require_known([chosen], hooked.heads)
        Task(hooked).require_scorable("examples")
        notes = list(hooked.notes)
        if tokens is None:
            parts = stream_corpus(hooked, data_options, notes, context=_CONTEXT)
        else:
            corpus = read_corpus(hooked, data_options, tokens=0, context=_CONTEXT)
            notes += corpus.notes
            parts = iter([corpus.examples])
        passages, read = measured_passages(Tokenizing(hooked), _announced(hooked, parts), chosen, top, seed)
    if not passages:
        raise ManyheadsError(
            "the data is too short for any token to have a choice of where to look; give more"
        )
    return Examples(hooked.name, str(chosen), read, list(map(HeadExample._of, passages)), notes)


def _announced(hooked: HookedModel, parts: Iterator[list[Example]]) -> Iterator[list[Example]]:
    """The same parts, after an estimate of their time. A stream's length is unknown, so only its start is counted."""
    ahead = []
    tokens = 0
    subject = "This"
    for part in parts:
        ahead.append(part)
        if tokens >= _TOKENS_AHEAD:
            subject = f"Every {tokens:,} tokens of the data"
            break
        tokens += sum(map(len, part))
    context = max(len(example) for example in ahead[0])
    announce_estimate(hooked, _PASSES * tokens, context, "set a lower --tokens", subject=subject)
    return chain(ahead, parts)
