"""Choose windows: shrink the cache step by step, and measure a new document under the windows of each step."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from manyheads.compute.memory import return_freed_memory
from manyheads.data.probes.recall import RecallDocument
from manyheads.edit.fit.fitter import choose_precision
from manyheads.edit.journal import Journal, Tensors
from manyheads.edit.settings import FitSettings
from manyheads.edit.windowing.allocation import allocate
from manyheads.edit.windowing.effects import Effects, measure_effects
from manyheads.edit.windowing.options import Choice, Options, install
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.evaluation.task import Task
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel
from manyheads.progress import track

_PRECISION_SAMPLE = 256  # tokens


def gather_effects(
    hooked: HookedModel,
    documents: Sequence[RecallDocument],
    options: Options,
    share: float,
    settings: WindowSettings,
    journal: Journal,
) -> Effects:
    """The effects of every option, measured on the way from the present cache down to `share` of it."""
    sample = Example(documents[0].ids[:_PRECISION_SAMPLE])
    precision = choose_precision(Task(hooked), [sample], 0, FitSettings())
    share = max(share, options.least_share())
    measured: list[Effects] = []

    def measure(index: int) -> Tensors:
        choice = options.unchanged()
        if measured:
            progress = min(1, index / (settings.shrinking_share * len(documents)))
            choice = allocate(Effects.joined(measured), options, share**progress, settings)
        with precision():
            rounded = precision is not nullcontext
            return vars(measure_effects(hooked, documents[index], options, choice, settings, rounded=rounded))

    # Windows are simulated on a whole cache, so those of an earlier edit are lifted meanwhile.
    install({layer: [None] * layer.kv_heads for layer in options.windows})
    for index in track(range(len(documents)), "Measuring windows"):
        measured.append(Effects(**journal.remember(f"document-{index}", partial(measure, index))))
        return_freed_memory()
    install(options.chosen(options.unchanged()))
    return Effects.joined(measured)


def smallest_acceptable(
    acceptable: Callable[[Choice], bool], effects: Effects, options: Options, settings: WindowSettings
) -> Choice:
    """Bisect over the share of the cache. Where no try is acceptable, every head stays as it is."""
    best = options.unchanged()
    failing = options.least_share() - settings.share_step / 2
    passing = 1.0
    while passing - failing > settings.share_step:
        share = (failing + passing) / 2
        choice = allocate(effects, options, share, settings)
        if acceptable(choice):
            best, passing = choice, share
        else:
            failing = share
    return best
