"""`manyheads.rank`."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from manyheads.analysis.importance.ranker import Ranker, require_rankable
from manyheads.analysis.importance.registry import METHODS, method_named
from manyheads.api.result import Result, head_row, index_of, paths_among, require_plottable
from manyheads.compute.distributed import process_group
from manyheads.compute.onednn import fast_float32
from manyheads.data.corpus import Corpus, DataOptions, read_corpus
from manyheads.edit.pruning.curve import CurvePoint, quality_curve
from manyheads.errors import ManyheadsError
from manyheads.evaluation.estimate import announce_estimate
from manyheads.evaluation.quality import held_out_tokens
from manyheads.files.text.records import Columns
from manyheads.files.writing.atomic import write_file
from manyheads.files.writing.outputs import check_outputs
from manyheads.heads import HeadId, parse_head
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.report.summaries.blocks import summary_html
from manyheads.report.summaries.ranking import ranking_summary
from manyheads.report.tables import html_image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOKENS = 2048
_CONTEXT = 128
_CURVE_PASSES = 40  # a repair and two scores at each point
_CURVE_TOKENS = 4096  # the repair needs several tokens for each dimension


@dataclass(frozen=True)
class RankedHead:
    id: str
    importance: float


class Ranking(Result):
    """Every head's importance, the most important first. `ranking["L5H5"]` is one head."""

    def __init__(
        self,
        model: str,
        method: str,
        ablation: str,
        tokens: int,
        scores: dict[HeadId, float],
        inputs: Sequence[object] = (),
    ) -> None:
        self._inputs = paths_among(inputs)
        self.notes: list[str] = []
        self.curve: list[CurvePoint] | None = None
        self.model = model
        self.method = method
        self.tokens = tokens
        self.ablation = ablation if METHODS[method].ablates else None
        self._order = sorted(scores, key=scores.__getitem__, reverse=not METHODS[method].lowest_first)
        self.heads = [RankedHead(str(head), scores[head]) for head in self._order]

    def __getitem__(self, head: str) -> RankedHead:
        return self.heads[index_of(head, self._order)]

    def __repr__(self) -> str:
        return f"<Ranking of {len(self.heads)} heads of {self.model} by {self.method}>"

    def plot(self, what: str = "importance") -> "Figure":
        """A map of every head's `importance`, or the `curve` of quality against the share of heads removed."""
        from manyheads.report.plots.curve import curve_plot
        from manyheads.report.plots.figures import head_map

        require_plottable(what, ("importance", "curve"))
        if what == "importance":
            values = {head.id: head.importance for head in self.heads}
            method = METHODS[self.method]
            return head_map(values, f"Importance ({method.title})", self.model, log=method.ablates)
        if self.curve is None:
            raise ManyheadsError("this ranking has no curve; rank with curve=True")
        return curve_plot(self.model, self.method, self._fields()["curve"])

    def save_curve(self, path: str | PathLike[str]) -> None:
        """Write the plot of quality against the share of heads removed, as a PNG."""
        check_outputs([path], self._inputs)
        write_file(Path(path), self._curve_png())

    def _curve_png(self) -> bytes:
        from manyheads.report.plots.figures import png_of

        return png_of(self.plot("curve"))

    def _rows(self) -> list[dict[str, Any]]:
        return [
            head_row(head.id, {"rank": rank, "importance": head.importance})
            for rank, head in enumerate(self.heads, 1)
        ]

    def _repr_html_(self) -> str:
        plot = (
            html_image(self._curve_png(), "Quality against the share of heads removed") if self.curve else ""
        )
        return plot + summary_html(ranking_summary(self._fields()))

    def _fields(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "method": self.method,
            "ablation": self.ablation,
            "tokens": self.tokens,
            "heads": [vars(head) for head in self.heads],
            "curve": None if self.curve is None else list(map(asdict, self.curve)),
            "notes": self.notes,
        }


def rank(
    model: ModelSource,
    *,
    tokenizer: Any = None,
    method: str = "fisher",
    ablation: Literal["mean", "zero"] = "mean",
    curve: bool = False,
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
) -> Ranking:
    """Measure how much each head matters on `data`, or on the built-in prose. Labels are optional.

    `method` is fisher, ablation, solo, michel, lrp or ov-norm. The first three replace a head's output by its mean,
    or by zero with `ablation="zero"`. `curve` also measures quality on held-out text as ever more heads go.
    """
    chosen = method_named(method)
    if ablation not in ("mean", "zero"):
        raise ManyheadsError(f"ablation is 'mean' or 'zero', not {ablation!r}")
    if ablation == "zero" and not chosen.ablates:
        ablating = ", ".join(name for name, other in METHODS.items() if other.ablates)
        raise ManyheadsError(f"{method} ablates nothing; leave --ablation out, or use one of {ablating}")
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    reads_text = chosen.needs_text or curve
    # The curve prunes and refits a copy of the model.
    load_options = LoadOptions(device, dtype, trust_remote_code, revision, read_only=not curve)
    with (
        process_group(),
        open_model(model, tokenizer, load_options, needs_text=reads_text) as hooked,
        fast_float32(hooked.model),
    ):
        require_rankable(hooked, method)
        corpus = Corpus([], [], 0)
        if reads_text:
            held_out = held_out_tokens(hooked) if curve else 0
            wanted = _CURVE_TOKENS if curve else _TOKENS
            corpus = read_corpus(hooked, data_options, tokens=wanted, context=_CONTEXT, held_out=held_out)
        workload = (chosen.passes(len(hooked.heads)) + (_CURVE_PASSES if curve else 0)) * corpus.tokens
        announce_estimate(hooked, workload, corpus.context, "lower --tokens")
        scores = Ranker(hooked, corpus.examples, seed, ablation == "zero").scores(method)
        ranking = Ranking(hooked.name, method, ablation, corpus.tokens, scores, [model, data])
        ranking.notes = [*hooked.notes, *corpus.notes]
        if not reads_text and any(
            given is not None for given in (data, tokens, context, encoding, *astuple(columns))
        ):
            ranking.notes.append(
                f"{method} reads only the weights, so the data and its settings were not used."
            )
        if curve:
            ranking.curve = quality_curve(
                hooked, corpus, [parse_head(head.id) for head in reversed(ranking.heads)], seed
            )
    return ranking
