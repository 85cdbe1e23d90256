"""Apply an edit from the first layer up, repairing each layer on what the edited layers below it give.

The intact model's pass stays one block ahead, so one copy of the weights serves as both teacher and student.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from manyheads.edit.calibration import Calibration
from manyheads.edit.descent import restore, snapshot
from manyheads.edit.journal import Journal, Tensors
from manyheads.edit.layer_fit import Aim, Pace, descend, refit_output
from manyheads.edit.rounds import Rounds
from manyheads.models.attention_call import AttentionCall, catching
from manyheads.models.layers import Layer
from manyheads.models.memory import return_freed_memory
from manyheads.models.replay import Replay, blocks_of
from manyheads.models.subject import Subject
from manyheads.models.weights import HeadWeights, attention_parameters, write_weights
from manyheads.progress import track

# A layer's weights after the edit and before any fitting; None leaves its shape as it is.
Plan = Callable[[Layer], HeadWeights | None]


def apply_plan(subject: Subject, plan: Plan) -> None:
    for layer in subject.layers:
        if (weights := plan(layer)) is not None:
            write_weights(layer, weights)


def fit_layerwise(
    subject: Subject,
    plan: Plan,
    calibration: Calibration,
    pace: Pace | None,
    seed: int,
    journal: Journal,
    stage: str,
) -> Rounds[Replay]:
    """Edit and repair every layer, with gradient steps if given a `pace`. Returns the intact model's passes."""
    teacher = calibration.rounds(subject).map(partial(Replay, subject))
    student: Rounds[Replay] | None = None  # until the first change, the teacher's passes serve for both

    def fit(layer: Layer, passes: Rounds[Replay], aims: Rounds[Aim], edited: bool) -> Tensors:
        lessons = passes.map(partial(_call_of, layer)).beside(aims)
        refit_output(layer, lessons)
        if pace and edited and layer.numbers:
            descend(layer, lessons, pace, seed + layer.index)
            refit_output(layer, lessons)
        return snapshot(attention_parameters(layer))

    for block in track(blocks_of(subject), "Fitting layers"):
        layers = [layer for layer in subject.layers if layer.block is block]
        below = teacher
        return_freed_memory()
        teacher, aims = _advance(teacher, layers)
        for layer in layers:
            if (weights := plan(layer)) is not None:
                write_weights(layer, weights)
                student = student or below
            if student is not None:
                fitted = partial(fit, layer, student, aims[layer], weights is not None)
                restore(attention_parameters(layer), journal.remember(f"{stage}-{layer.name}", fitted))
        if student is not None and block is not subject.layers[-1].block:
            student = student.map(Replay.advanced)
    return teacher


def _call_of(layer: Layer, replay: Replay) -> AttentionCall:
    with catching(layer) as call:
        replay.run(until=layer.out)
    return call


def _advance(
    passes: Rounds[Replay], layers: Sequence[Layer]
) -> tuple[Rounds[Replay], dict[Layer, Rounds[Aim]]]:
    def advance(replay: Replay) -> tuple[Replay, dict[Layer, Aim]]:
        with ExitStack() as hooks:
            calls = [hooks.enter_context(catching(layer)) for layer in layers]
            advanced = replay.advanced()
        return advanced, {call.layer: Aim.of(call, replay.batch.queries(call.layer)[1]) for call in calls}

    results = passes.map(advance)

    def aims(layer: Layer) -> Rounds[Aim]:
        return results.map(lambda result: result[1][layer])

    return results.map(lambda result: result[0]), {layer: aims(layer) for layer in layers}
