"""`prune` as an edit: measure what each head is worth, choose those that stay, and slice and fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from manyheads.analysis.census import probe_roles
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.layerwise import reshape_layers
from manyheads.edit.pipeline import Job, Outcome
from manyheads.edit.pruning.choosing import Chooser, measure_heads
from manyheads.edit.pruning.learned_gates import gated_order
from manyheads.edit.pruning.removal import Weights, deepest_within, sliced_to, without
from manyheads.edit.settings import Effort, FitSettings
from manyheads.models.layers import plan_of
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.plan import Plan
from manyheads.runtimes.shapes import ShapeRules


@dataclass(frozen=True)
class Measured:
    specialists: dict[str, list[str]]  # the heads that hold each role
    fitter: Fitter | None
    count: int  # of the heads that go
    plan_without: Callable[[int], Plan]  # the best plan for a count
    fitted: Weights | None = None  # from the trial that --max-drop settled on


@dataclass(frozen=True)
class Pruning:
    settings: FitSettings | None  # None only slices named heads, which needs no text
    named: Plan | None  # what is left, where the user names the heads
    counts: Sequence[int]  # otherwise the numbers of heads that could go: one, or for --max-drop all
    method: str
    uniform: bool
    rules: ShapeRules | None

    def measure(self, job: Job) -> Measured:
        specialists = _specialists(job.hooked, job.seed)
        fitter = Fitter.for_job(job, self.settings) if self.settings else None
        if named := self.named:
            return Measured(specialists, fitter, 0, lambda _: named)
        assert fitter is not None, "only named heads go without a calibration"
        if self.method == "gates":
            gated = without(job.hooked.layers, gated_order(fitter, self.counts[0])[: self.counts[0]])
            return Measured(specialists, fitter, self.counts[0], lambda _: gated)
        statistics = measure_heads(fitter, repaired=fitter.settings.effort != Effort.NONE)
        chooser = Chooser(statistics, uniform=self.uniform, rules=self.rules)
        if job.budget is None:
            return Measured(specialists, fitter, self.counts[0], chooser.plan)
        count, fitted = deepest_within(job.budget, self.counts, chooser, fitter)
        return Measured(specialists, fitter, count, chooser.plan, fitted)

    def choose(self, measured: Measured) -> Plan:
        return measured.plan_without(measured.count)

    def apply(self, job: Job, measured: Measured, plan: Plan) -> Outcome:
        hooked, fitter = job.hooked, measured.fitter
        heads = hooked.heads
        if fitter is None or plan == plan_of(hooked.layers):
            reshape_layers(hooked, sliced_to(plan))
        elif measured.fitted:
            measured.fitted.install(fitter)
        else:
            fitter.fit(sliced_to(plan), fitter.settings.effort)

        kept = set(hooked.heads)
        removed = [str(head) for head in heads if head not in kept]
        lost = {
            role: [head for head in held if head in removed] for role, held in measured.specialists.items()
        }
        return Outcome(
            {"removed": removed, "removed_specialists": {role: held for role, held in lost.items() if held}},
            ["No head can go within this budget."] if job.budget and not removed else [],
        )


def _specialists(hooked: HookedModel, seed: int) -> dict[str, list[str]]:
    reads_text = hooked.tokenizer is not None and hooked.medium == Medium.TEXT
    findings = probe_roles(Tokenizing(hooked), seed) if reads_text else {}
    return {role: [str(head) for head in found if found[head].earned] for role, found in findings.items()}
