"""The result of `manyheads.trace`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from manyheads.analysis.tracing.circuit import CurvePoint, Edge, FoundCircuit
from manyheads.analysis.tracing.direct import EMBED
from manyheads.analysis.tracing.effects import BIAS, Effects, Patches
from manyheads.analysis.tracing.shown import ShownText
from manyheads.api.result import Result, head_row, index_of, require_plottable
from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import write_file
from manyheads.files.writing.outputs import check_outputs
from manyheads.report.circuit_page.render import circuit_page
from manyheads.report.summaries.blocks import summary_html
from manyheads.report.summaries.trace import trace_summary
from manyheads.runtimes.transformers.record_names import public_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True)
class TracedHead:
    """A node's effects: means over the prompts, with their standard errors. None was not measured."""

    id: str
    direct_effect: float | None
    patch_effect: float | None
    path_effect: float | None
    direct_error: float | None
    patch_error: float | None
    path_error: float | None
    direct_by_prompt: list[float | None] | None = field(repr=False)
    patch_by_prompt: list[float | None] | None = field(repr=False)
    path_by_prompt: list[float | None] | None = field(repr=False)
    patch_by_position: list[float | None] | None = field(repr=False)  # at each of `Trace.positions`
    path_by_position: list[float | None] | None = field(repr=False)


@dataclass(frozen=True)
class Circuit:
    heads: list[str]  # strongest first
    edges: int
    faithfulness: float
    faithfulness_error: float | None
    cmd: float  # the area between the curve and the whole model
    total_edges: int
    curve: list[CurvePoint] = field(repr=False)
    chosen_on: list[int] = field(repr=False)  # indices into the prompts
    measured_on: list[int] = field(repr=False)


class Trace(Result):
    """Each head's and MLP's effect on a task, and the circuit if one was asked for. `trace["L9H9"]` is one head."""

    def __init__(
        self,
        model: str,
        start_token: str | None,
        patches: Patches,
        effects: Effects,
        found: FoundCircuit | None,
        shown: Sequence[ShownText],
        notes: list[str],
        inputs: Sequence[object],
    ) -> None:
        self.model = model
        self.prompts = len(effects.values)
        self.start_token = start_token
        self.to = patches.receivers.names if patches.receivers else None
        self.denoise = patches.denoise
        self.metric = effects.metric
        self.accuracy = effects.right.double().mean().item()
        self.logit_difference = effects.values.mean().item()
        self.corrupt_logit_difference = _mean(effects.corrupt_values)
        self.metric_by_prompt = _listed(effects.values)
        self.corrupt_metric_by_prompt = _listed(effects.corrupt_values)
        self.positions = list(effects.positions)
        self.tokens = list(effects.positions.values())
        self.heads = [_traced(str(head), effects) for head in effects.heads]
        self.mlps = [_traced(name, effects) for name in effects.mlps]
        self.rest = [_traced(name, effects) for name in (EMBED, BIAS) if name in effects.by_prompt["direct"]]
        self.edges: list[Edge] | None = found.edges if found else None
        self.circuit = _circuit(found) if found else None
        self._measuring_notes = effects.notes + (found.notes if found else [])
        self.notes = notes + self._measuring_notes
        self._head_ids = effects.heads
        self._kinds = ["direct", "patch", *(["path"] if self.to else [])]
        self._shown = shown
        self._parts = found.parts if found else {}
        self._input_paths = [given for given in inputs if isinstance(given, str | PathLike)]

    def __getitem__(self, name: str) -> TracedHead:
        for node in self.mlps + self.rest:
            if node.id.lower() == str(name).lower():
                return node
        return self.heads[index_of(name, self._head_ids)]

    def __repr__(self) -> str:
        return f"<Trace of {len(self.heads)} heads of {self.model} on {self.prompts} prompts>"

    def to_frame(self, table: str = "heads") -> "DataFrame":
        """A pandas table of the `heads`, `mlps`, `rest`, `prompts`, `positions`, `edges` or the `curve`."""
        from pandas import DataFrame  # slow to import

        tables = self._tables()
        if table not in tables:
            raise ManyheadsError(f"this trace has no table {table!r}; it has {', '.join(tables)}")
        return super().to_frame() if table == "heads" else DataFrame(tables[table]())

    def plot(self, what: str | None = None, *, edges: int | None = None) -> "Figure":
        """A figure of an effect by head, such as `patch_effect`; or of `mlps`, `positions` or `faithfulness`; or of the
        `circuit`, with its strongest `edges`, 20 by default."""
        from manyheads.report.plots.trace import available_plots  # slow to import

        plots = available_plots(self._shared_fields(), self._parts, edges)
        what = what or (next(iter(plots)) if edges is None else "circuit")
        require_plottable(what, plots)
        return plots[what]()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the circuit's page: one HTML file that works offline."""
        if self.circuit is None:
            raise ManyheadsError(
                "the page shows a circuit, and this trace has none; call trace with edges=True"
            )
        check_outputs([Path(path)], self._input_paths)
        write_file(Path(path), circuit_page(self._shared_fields(), self._parts, self._shown))

    def _repr_html_(self) -> str:
        return summary_html(trace_summary(self._fields()))

    def _fields(self) -> dict[str, Any]:
        circuit = None
        if self.circuit:
            circuit = vars(self.circuit) | {"curve": [vars(point) for point in self.circuit.curve]}
        return {
            "model": self.model,
            "prompts": self.prompts,
            "start_token": self.start_token,
            "to": self.to,
            "denoise": self.denoise,
            "metric": self.metric,
            "accuracy": self.accuracy,
            "logit_difference": self.logit_difference,
            "corrupt_logit_difference": self.corrupt_logit_difference,
            "metric_by_prompt": self.metric_by_prompt,
            "corrupt_metric_by_prompt": self.corrupt_metric_by_prompt,
            "positions": self.positions,
            "tokens": self.tokens,
            "heads": [vars(head) for head in self.heads],
            "mlps": [vars(mlp) for mlp in self.mlps],
            "rest": [vars(node) for node in self.rest],
            "edges": None if self.edges is None else self._edge_rows(),
            "circuit": circuit,
            "notes": self.notes,
        }

    def _shared_fields(self) -> dict[str, Any]:
        """Pages and figures get shared, so they name none of the user's folders, files or columns."""
        return self._fields() | {"model": public_name(self.model), "notes": self._measuring_notes}

    def _tables(self) -> dict[str, Any]:
        tables = {
            "heads": self._rows,
            "mlps": lambda: [self._means(mlp) for mlp in self.mlps],
            "rest": lambda: [self._means(node) for node in self.rest],
            "prompts": self._prompt_rows,
        }
        if self.positions:
            tables["positions"] = self._position_rows
        if self.circuit:
            curve = self.circuit.curve
            tables |= {"edges": self._edge_rows, "curve": lambda: [vars(point) for point in curve]}
        return tables

    def _rows(self) -> list[dict[str, Any]]:
        return [head_row(head.id, self._means(head)) for head in self.heads]

    def _means(self, node: TracedHead) -> dict[str, Any]:
        names = [f"{kind}_{figure}" for kind in self._kinds for figure in ("effect", "error")]
        return {"id": node.id} | {name: _number(getattr(node, name)) for name in names}

    def _prompt_rows(self) -> list[dict[str, Any]]:
        return [
            {"id": node.id, "prompt": index} | _effects_at(node, self._kinds, "by_prompt", index)
            for node in self.heads + self.mlps + self.rest
            for index in range(self.prompts)
        ]

    def _position_rows(self) -> list[dict[str, Any]]:
        return [
            {"id": node.id, "position": position, "token": self.tokens[index]}
            | _effects_at(node, self._kinds[1:], "by_position", index)
            for node in self.heads + self.mlps
            for index, position in enumerate(self.positions)
        ]

    def _edge_rows(self) -> list[dict[str, Any]]:
        return [
            {"from": edge.source, "to": edge.target, "input": edge.input, "score": edge.score}
            for edge in self.edges or []
        ]


def _traced(name: str, effects: Effects) -> TracedHead:
    figures: dict[str, Any] = {}
    for kind in ("direct", "patch", "path"):
        values = effects.by_prompt[kind].get(name)
        figures[f"{kind}_effect"] = _mean(values)
        figures[f"{kind}_error"] = _standard_error(values)
        figures[f"{kind}_by_prompt"] = _listed(values)
        if kind != "direct":
            figures[f"{kind}_by_position"] = _listed(effects.by_position[kind].get(name))
    return TracedHead(name, **figures)


def _effects_at(node: TracedHead, kinds: Sequence[str], by: str, index: int) -> dict[str, float]:
    lists = {kind: getattr(node, f"{kind}_{by}") for kind in kinds}
    return {f"{kind}_effect": _number(values and values[index]) for kind, values in lists.items()}


def _circuit(found: FoundCircuit) -> Circuit:
    return Circuit(
        heads=found.heads,
        edges=len(found.edges),
        faithfulness=found.measured.faithfulness,
        faithfulness_error=found.measured.error,
        cmd=found.cmd,
        total_edges=found.total_edges,
        curve=found.curve,
        chosen_on=found.chosen_on,
        measured_on=found.measured_on,
    )


def _mean(values: Tensor | None) -> float | None:
    return None if values is None else values.nanmean().item()


def _standard_error(values: Tensor | None) -> float | None:
    if values is None:
        return None
    known = values[~values.isnan()]
    return known.std().item() / len(known) ** 0.5 if len(known) > 1 else None


def _listed(values: Tensor | None) -> list[float | None] | None:
    return None if values is None else [None if math.isnan(value) else value for value in values.tolist()]


def _number(value: Any) -> float:
    """In a table, a missing number is NaN, so that its column stays numeric."""
    return math.nan if value is None else value
