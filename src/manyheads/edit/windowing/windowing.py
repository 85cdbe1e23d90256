"""`window` as an edit: measure what each window would cost each KV head, and spend the cache where it matters."""

from dataclasses import dataclass

from manyheads.edit.pipeline import Job, Outcome
from manyheads.edit.windowing.allocation import allocate
from manyheads.edit.windowing.documents import calibration_documents
from manyheads.edit.windowing.options import Choice, Options, install
from manyheads.edit.windowing.request import describe_windows, windows_by_head
from manyheads.edit.windowing.search import gather_effects, smallest_acceptable
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.models.layers import plan_of
from manyheads.plan import Keep, Plan


@dataclass(frozen=True)
class Measured:
    plan: Plan  # the present one
    choice: Choice


@dataclass(frozen=True)
class Windowing:
    settings: WindowSettings
    options: Options
    share: float | None  # of the cache; None under --max-drop
    context: int
    tokens: int  # of calibration text

    def measure(self, job: Job) -> Measured:
        hooked, options, settings, budget = job.hooked, self.options, self.settings, job.budget
        present = plan_of(hooked.layers)
        documents = calibration_documents(
            hooked,
            job.text.corpus,
            tokens=self.tokens,
            context=self.context,
            seed=job.seed,
            settings=settings,
            journal=job.journal,
        )
        share = self.share or settings.open_target
        effects = gather_effects(hooked, documents, options, share, settings, job.journal)
        if budget is None:
            return Measured(present, allocate(effects, options, share, settings))

        def is_within(choice: Choice) -> bool:
            install(options.chosen(choice))
            return budget.is_kept()

        choice = smallest_acceptable(is_within, effects, options, settings)
        install(options.chosen(options.unchanged()))
        return Measured(present, choice)

    def choose(self, measured: Measured) -> Plan:
        windows = self.options.chosen(measured.choice).values()
        return measured.plan.with_keeps([Keep(window) for layer in windows for window in layer])

    def apply(self, job: Job, measured: Measured, plan: Plan) -> Outcome:
        planned = zip(job.hooked.layers, plan.layers, strict=True)
        install({layer: [keep.window for keep in own.keeps] for layer, own in planned})
        return Outcome(
            {"windows": windows_by_head(self.options, measured.choice), "context": self.context},
            [describe_windows(self.options, measured.choice, self.context)],
        )
