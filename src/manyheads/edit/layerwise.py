"""Apply an edit from the first layer up, repairing each layer on what the edited layers below it give.

The intact model's pass stays one block ahead, so one copy of the weights serves as both teacher and student.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from manyheads.edit.calibration import Calibration
from manyheads.edit.descent import restore, snapshot
from manyheads.edit.journal import Journal, Tensors
from manyheads.edit.layer_fit import Aim, descend, refit_output
from manyheads.models.attention_call import catching
from manyheads.models.layers import Layer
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
    steps: int,
    seed: int,
    journal: Journal,
    stage: str,
) -> list[Replay]:
    """Edit and repair every layer, with `steps` gradient steps each. Returns the intact model's finished passes."""
    teacher = [Replay(subject, batch) for batch in calibration.batches]
    student: list[Replay] | None = None  # until the first change, the teacher's passes are the student's too
    split = len(calibration.fitting)

    def fit(layer: Layer, passes: Sequence[Replay], aims: Sequence[Aim], edited: bool) -> Tensors:
        lessons = []
        for replay, aim in zip(passes, aims, strict=True):
            with catching(layer) as call:
                replay.run(until=layer.out)
            lessons.append((call, aim))
        refit_output(layer, lessons[:split], lessons[split:])
        if steps and edited and layer.numbers:
            descend(layer, lessons[:split], lessons[split:], steps, seed + layer.index)
            refit_output(layer, lessons[:split], lessons[split:])
        return snapshot(attention_parameters(layer))

    for block in track(blocks_of(subject), "Fitting layers"):
        layers = [layer for layer in subject.layers if layer.block is block]
        below = teacher
        teacher, aims = _advance(teacher, layers)
        for layer in layers:
            if (weights := plan(layer)) is not None:
                write_weights(layer, weights)
                student = student or below
            if student is not None:
                fitted = partial(fit, layer, student, aims[layer], weights is not None)
                restore(attention_parameters(layer), journal.remember(f"{stage}-{layer.name}", fitted))
        if student is not None and block is not subject.layers[-1].block:
            student = [replay.advanced() for replay in student]
    return teacher


def _advance(
    passes: Sequence[Replay], layers: Sequence[Layer]
) -> tuple[list[Replay], dict[Layer, list[Aim]]]:
    advanced = []
    aims: dict[Layer, list[Aim]] = {layer: [] for layer in layers}
    for replay in passes:
        with ExitStack() as hooks:
            calls = [hooks.enter_context(catching(layer)) for layer in layers]
            advanced.append(replay.advanced())
        for call in calls:
            aims[call.layer].append(Aim.of(call, replay.batch.queries(call.layer)[1]))
    return advanced, aims
