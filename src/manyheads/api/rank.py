"""`manyheads.rank`."""

from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from manyheads.analysis.importance.methods import Ranker, require_method
from manyheads.api.result import Result
from manyheads.data.corpus import Corpus, DataOptions, read_corpus
from manyheads.edit.pruning.curve import CurvePoint, quality_curve
from manyheads.errors import ManyheadsError
from manyheads.evaluation.quality import held_out_tokens
from manyheads.files.atomic import write_file
from manyheads.files.records import Columns
from manyheads.heads import HeadId, parse_head, require_known
from manyheads.models.loading import LoadOptions
from manyheads.models.opening import ModelSource, open_model
from manyheads.report.tables import html_image, html_table
from manyheads.runtime.distributed import process_group

_TOKENS, _CONTEXT = 2048, 128
_CURVE_TOKENS = 4096  # the repair needs several tokens for each dimension
_SHOWN = 15

_MEANINGS = {
    "fisher": "An estimate of the divergence, in nats a prediction, when the head is ablated to {}.",
    "ablation": "The divergence, in nats a prediction, when the head is ablated to {}.",
    "solo": "The divergence, in nats a prediction, when the layer's other heads are ablated to {}; low comes first.",
    "michel": "The mean absolute gradient at the head's gate, normalised in each layer.",
    "lrp": "The mean absolute relevance of the head's output to the top logit.",
    "ov-norm": "The Frobenius norm of the head's OV map.",
}


@dataclass(frozen=True)
class RankedHead:
    id: str
    importance: float


class Ranking(Result):
    """Every head's importance, the most important first. `ranking["L5H5"]` is one head."""

    def __init__(
        self, model: str, method: str, ablation: str, tokens: int, scores: dict[HeadId, float]
    ) -> None:
        self.curve: list[CurvePoint] | None = None
        self.model, self.method, self.tokens = model, method, tokens
        self.ablation = ablation if "{}" in _MEANINGS[method] else None
        self._order = sorted(scores, key=scores.__getitem__, reverse=method != "solo")
        self.heads = [RankedHead(str(head), scores[head]) for head in self._order]

    def __getitem__(self, head: str) -> RankedHead:
        wanted = parse_head(head)
        require_known([wanted], self._order)
        return self.heads[self._order.index(wanted)]

    def __repr__(self) -> str:
        return f"<Ranking of {len(self.heads)} heads of {self.model} by {self.method}>"

    def save_curve(self, path: str | PathLike[str]) -> None:
        """Write the plot of quality against the share of heads removed, as a PNG."""
        write_file(Path(path), self._plot())

    def _plot(self) -> bytes:
        from manyheads.report.curve_plot import curve_plot  # matplotlib is slow to import

        if self.curve is None:
            raise ManyheadsError("this ranking has no curve; rank with curve=True")
        return curve_plot(self.model, self.method, list(map(asdict, self.curve)))

    def _repr_html_(self) -> str:
        plot = html_image(self._plot(), "Quality against the share of heads removed") if self.curve else ""
        return plot + html_table(*summary(self))

    def _fields(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "method": self.method,
            "ablation": self.ablation,
            "tokens": self.tokens,
            "heads": [vars(head) for head in self.heads],
            "curve": None if self.curve is None else list(map(asdict, self.curve)),
        }


def summary(ranking: Ranking) -> tuple[list[str], list[list[str]], list[str]]:
    """The header, rows and notes of a table of the two ends of the ranking."""
    rows = [[head.id, str(index), f"{head.importance:.3g}"] for index, head in enumerate(ranking.heads, 1)]
    if len(rows) > 2 * _SHOWN:
        rows[_SHOWN:-_SHOWN] = [["…", "", ""]]
    meaning = _MEANINGS[ranking.method].format("zero" if ranking.ablation == "zero" else "the mean")
    return ["Head", "Rank", ranking.method], rows, [meaning]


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
    tokens: int | str | None = None,
    context: int | str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Ranking:
    """Measure how much each head matters on `data`, or on the built-in prose. Labels are optional.

    `method` is fisher, ablation, solo, michel, lrp or ov-norm. The first three replace a head's output by its mean,
    or by zero with `ablation="zero"`. `curve` also measures quality on held-out text as ever more heads go.
    """
    require_method(method)
    if ablation not in ("mean", "zero"):
        raise ManyheadsError(f"ablation is 'mean' or 'zero', not {ablation!r}")
    if ablation == "zero" and "{}" not in _MEANINGS[method]:
        raise ManyheadsError(
            f"{method} ablates nothing; leave --ablation out, or use fisher, ablation or solo"
        )
    data_options = DataOptions(
        data, Columns(column, pair_column, target_column, label_column), tokens, context
    )
    reads_text = method != "ov-norm" or curve
    load_options = LoadOptions(device, dtype, trust_remote_code)
    with process_group(), open_model(model, tokenizer, load_options, needs_text=reads_text) as hooked:
        corpus = Corpus([], [], 0)
        if reads_text:
            held_out = held_out_tokens(hooked) if curve else 0
            corpus = read_corpus(
                hooked,
                data_options,
                tokens=_CURVE_TOKENS if curve else _TOKENS,
                context=_CONTEXT,
                held_out=held_out,
            )
        scores = Ranker(hooked, corpus.examples, seed, ablation == "zero").scores(method)
        ranking = Ranking(hooked.name, method, ablation, corpus.tokens, scores)
        if curve:
            ranking.curve = quality_curve(
                hooked, corpus, [parse_head(head.id) for head in reversed(ranking.heads)], seed
            )
    return ranking
