"""`manyheads.circuits`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from manyheads.analysis.circuits.assembly import CircuitOptions, require_circuits, study_circuits
from manyheads.analysis.circuits.wiring import PORTS, HeadCircuit, Partner, Wiring
from manyheads.analysis.workload import circuits_workload
from manyheads.api.result import Result, head_row, index_of, require_plottable, with_ids
from manyheads.compute.onednn import fast_float32
from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.estimate import announce_estimate
from manyheads.files.text.records import Columns
from manyheads.heads import parse_heads, require_known
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.weights.rotary import has_rope
from manyheads.report.summaries.blocks import summary_html
from manyheads.report.summaries.circuits import circuits_summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOKENS = 512
_CONTEXT = 128
_SCORES = {
    "ov_norm": "OV norm",
    "ov_copying": "OV copying",
    "promotes_attended": "Share of attended words promoted",
    "suppresses_attended": "Share of attended words suppressed",
}


@dataclass(frozen=True)
class Composition:
    id: str
    score: float


@dataclass(frozen=True)
class CircuitHead:
    id: str
    ov_norm: float
    ov_copying: float | None
    qk_spectrum: list[float]
    ov_spectrum: list[float]
    looks_for: list[tuple[str, str]]  # a query token, and the key token that it scores highest
    writes: list[tuple[str, str]]  # an attended token, and the token whose logit that raises most
    suppresses: list[tuple[str, str]]  # the same for the logit that it lowers most
    promotes_attended: float | None  # the share of attended words that are among the ten it raises most
    suppresses_attended: float | None  # and among the ten it lowers most
    composes_with: dict[str, list[Composition]]  # by q, k and v: every earlier head, strongest first
    feeds: dict[str, list[Composition]]  # the same for its strongest later readers


@dataclass(frozen=True)
class FoundCircuit:
    """A previous-token head that feeds an induction head's keys."""

    upstream: str
    downstream: str
    composition: float
    induction: float  # the downstream head's score...
    ablated: float  # ...and the same with the upstream head mean-ablated
    confirmed: bool


@dataclass(frozen=True)
class LayerLikeness:
    """Cosines between each pair of a layer's heads."""

    heads: list[str]
    pattern: list[list[float]]
    output: list[list[float]]


class Circuits(Result):
    """Each head's QK and OV circuits, and how heads feed one another. `circuits["L5H5"]` is one head."""

    def __init__(self, model: str, wiring: Wiring, offset: int | None) -> None:
        self.model = model
        self.offset = offset
        self.chance = wiring.chance
        self.notes = wiring.notes
        self._order = list(wiring.heads)
        self.heads = [_described(str(head), circuit) for head, circuit in wiring.heads.items()]
        self.induction_circuits = [
            FoundCircuit(**with_ids(circuit))
            for circuit in wiring.induction_circuits
            if circuit.upstream in wiring.heads or circuit.downstream in wiring.heads
        ]
        self.likeness = {
            name: LayerLikeness(list(map(str, layer.heads)), layer.pattern, layer.output)
            for name, layer in wiring.likeness.items()
            if any(head in wiring.heads for head in layer.heads)
        }

    def __getitem__(self, head: str) -> CircuitHead:
        return self.heads[index_of(head, self._order)]

    def __repr__(self) -> str:
        return f"<Circuits of {len(self.heads)} heads of {self.model}>"

    def plot(self, what: str = "ov_norm", head: str | None = None) -> "Figure":
        """A map of a score such as `ov_norm`; or with `head`, of how strongly its `q`, `k` or `v` reads each head."""
        from manyheads.report.plots.figures import head_map

        if head is None:
            if what in PORTS:
                raise ManyheadsError(
                    f'say whose {what} to plot, as in plot("{what}", head="{self.heads[-1].id}")'
                )
            require_plottable(what, _SCORES)
            values = {row["id"]: row[what] for row in self._rows()}
            return head_map(values, _SCORES[what], self.model)
        require_plottable(what, PORTS)
        reader = self[head]
        if not reader.composes_with[what]:
            raise ManyheadsError(f"no earlier head feeds the {what} of {reader.id}; choose a later head")
        values = {partner.id: partner.score for partner in reader.composes_with[what]}
        label = f"{what.upper()}-composition (chance {self.chance:.3f})"
        return head_map(values, label, f"What {reader.id} reads in {self.model}")

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for head in self.heads:
            values: dict[str, Any] = {name: getattr(head, name) for name in _SCORES}
            for port, partners in head.composes_with.items():
                values[f"{port}_reads"] = partners[0].id if partners else None
                values[f"{port}_composition"] = partners[0].score if partners else None
            rows.append(head_row(head.id, values))
        return rows

    def _repr_html_(self) -> str:
        return summary_html(circuits_summary(self._fields()))

    def _fields(self) -> dict[str, Any]:
        def listed(ports: dict[str, list[Composition]]) -> dict[str, Any]:
            return {port: [vars(partner) for partner in partners] for port, partners in ports.items()}

        return {
            "model": self.model,
            "chance": self.chance,
            "offset": self.offset,
            "heads": [
                vars(head)
                | {name: listed(getattr(head, name)) for name in ("composes_with", "feeds")}
                | {
                    name: list(map(list, getattr(head, name)))
                    for name in ("looks_for", "writes", "suppresses")
                }
                for head in self.heads
            ],
            "induction_circuits": [vars(circuit) for circuit in self.induction_circuits],
            "likeness": {name: vars(layer) for name, layer in self.likeness.items()},
            "notes": self.notes,
        }


def _described(name: str, circuit: HeadCircuit) -> CircuitHead:
    def named(ports: dict[str, list[Partner]]) -> dict[str, list[Composition]]:
        return {
            port: [Composition(str(partner.head), partner.score) for partner in ports[port]] for port in PORTS
        }

    partners: dict[str, Any] = {"composes_with": named(circuit.composes_with), "feeds": named(circuit.feeds)}
    return CircuitHead(name, **vars(circuit) | partners)


def circuits(
    model: ModelSource,
    *,
    tokenizer: Any = None,
    head: str | Iterable[str] | None = None,
    offset: int = 0,
    data: Any = None,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    encoding: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    bos: bool = True,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Circuits:
    """Read each head's QK and OV circuits from the weights, with the composition between all heads.

    `head` keeps only these heads, and seeks their tokens in the whole vocabulary. Under RoPE, `offset` is how far the
    key lies behind the query. `data` is the text on which heads' likeness is measured.
    """
    chosen = None if head is None else parse_heads(head)
    if chosen == []:
        raise ManyheadsError("--head names no head; write L5H5, or leave it out for all")
    data_options = DataOptions(data, Columns(column, pair_column, target_column), tokens, context, encoding)
    with (
        open_model(model, tokenizer, LoadOptions(device, dtype, trust_remote_code, revision)) as hooked,
        fast_float32(hooked.model),
    ):
        require_circuits(hooked)
        require_known(chosen or (), hooked.heads)
        if offset and not has_rope(hooked):
            raise ManyheadsError(
                f"{hooked.name} has no RoPE, so its QK maps have no offset; leave --offset out"
            )
        if not 0 <= offset < hooked.context:
            raise ManyheadsError(
                f"--offset counts tokens back, from 0 to {hooked.context - 1:,}, not {offset}"
            )
        corpus = read_corpus(hooked, data_options, tokens=_TOKENS, context=_CONTEXT)
        tokenizing = Tokenizing(hooked, bos)
        options = CircuitOptions(chosen, None, None if chosen else CircuitOptions.words, offset)
        workload = circuits_workload(hooked, corpus.tokens, corpus.context, options)
        announce_estimate(hooked, workload, corpus.context, "lower --tokens, or name one --head")
        wiring = study_circuits(tokenizing, corpus.examples, seed, options)
        wiring.notes[:0] = [*hooked.notes, *corpus.notes, *tokenizing.notes()]
        return Circuits(hooked.name, wiring, offset if has_rope(hooked) else None)
