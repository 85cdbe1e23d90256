"""`share` as an edit: measure what merging KV heads would cost, choose the groups, and merge and fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.layerwise import reshape_layers
from manyheads.edit.pipeline import Job, Outcome
from manyheads.edit.settings import FitSettings
from manyheads.edit.sharing.grouping import (
    Group,
    cheapest_equal_groups,
    cheapest_groups,
    equal_groups,
    neighbours,
)
from manyheads.edit.sharing.mergers import Merger, measure_mergers, merged_to
from manyheads.models.layers import plan_of
from manyheads.plan import LayerPlan, Plan
from manyheads.progress import track


@dataclass(frozen=True)
class Measured:
    plan: Plan  # the present one
    fitter: Fitter | None
    mergers: dict[str, Merger]  # by the layer's name. The plain mean needs none


@dataclass(frozen=True)
class Sharing:
    settings: FitSettings | None  # None only averages, which needs no text
    layers: Sequence[str]  # the names of those that may lose KV heads
    kv_heads: int | None  # in each of them
    total: int  # or else in all of them together
    method: str
    equal: bool  # whether a layer's groups must be of one size

    def measure(self, job: Job) -> Measured:
        layers = [layer for layer in job.hooked.layers if layer.plan.name in self.layers]
        fitter = Fitter.for_job(job, self.settings) if self.settings else None
        mergers = measure_mergers(fitter, layers) if fitter and self.method == "fit" else {}
        return Measured(plan_of(job.hooked.layers), fitter, mergers)

    def choose(self, measured: Measured) -> Plan:
        counts = {name: measured.plan.layer(name).kv_heads for name in self.layers}
        costs = {name: merger.cost for name, merger in measured.mergers.items()}
        if not self.kv_heads:
            groups = (cheapest_equal_groups if self.equal else cheapest_groups)(counts, self.total, costs)
        elif self.method == "fit":
            groups = {
                name: equal_groups(counts[name], self.kv_heads, costs[name])
                for name in track(self.layers, "Grouping")
            }
        else:
            groups = {name: neighbours(counts[name], self.kv_heads) for name in self.layers}
        return Plan(tuple(_grouped(layer, groups.get(layer.name)) for layer in measured.plan.layers))

    def apply(self, job: Job, measured: Measured, plan: Plan) -> Outcome:
        reshape = merged_to(plan, measured.mergers)
        if measured.fitter:
            measured.fitter.fit(reshape, measured.fitter.settings.effort, merging=True)
        else:
            reshape_layers(job.hooked, reshape)
        return Outcome()


def _grouped(layer: LayerPlan, groups: Sequence[Group] | None) -> LayerPlan:
    """One KV head for each group, with the heads that read it next to each other."""
    if groups is None or len(groups) == layer.kv_heads:
        return layer
    reads = {
        head: number
        for number, group in enumerate(groups)
        for member in group
        for head, kv_head in zip(layer.heads, layer.kv_of_head, strict=True)
        if kv_head == member
    }
    return layer.keeping(list(reads)).sharing(list(reads.values()))
