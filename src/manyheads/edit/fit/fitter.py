"""How hard to work at making up for an edit."""

from dataclasses import dataclass
from enum import StrEnum

from manyheads.edit.calibration.batches import Calibration
from manyheads.edit.calibration.lengthening import joined_length
from manyheads.edit.fit.distillation import distil
from manyheads.edit.fit.layerwise import Plan, Schedule, apply_plan, fit_layerwise
from manyheads.edit.fit.precision import MatmulPrecision
from manyheads.edit.journal import Journal
from manyheads.errors import ManyheadsError
from manyheads.evaluation.task import Task
from manyheads.models.batch import Batch
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.models.weights.rotary import has_rope
from manyheads.models.weights.views import all_attention_parameters
from manyheads.runtime.memory import free_memory, require_memory

_MEASURED_TOKENS = 6144
# In vectors as wide as the model: what one layer's fit holds, and what each layer keeps for a backward pass.
_ROWS_A_TOKEN, _ROWS_A_BACKWARD_TOKEN = 10, 24
_LAYER_STEPS, _LAYER_RATES = 45, (0.003,)
# Merged heads must find new patterns, which is farther to go than making up for a head that is gone.
_FAR_FACTOR, _FAR_RATES = 4, (0.008, 0.002)
_ROPE_FACTOR = 2  # and farther still where the closed form could not mix a key's frequencies
_MOST_DISTILLED_ON_CPU = 2**27  # attention weights
_RATE = 0.002


class Fit(StrEnum):
    NONE = "none"
    QUICK = "quick"
    FULL = "full"

    @classmethod
    def named(cls, name: str) -> "Fit":
        if name not in list(cls):
            raise ManyheadsError(f"--fit is none, quick or full, not {name!r}")
        return cls(name)


def ends_by_distilling(hooked: HookedModel) -> bool:
    """Whether a full fit takes its last, whole-model pass. On a CPU a large model's would double time and memory."""
    return hooked.device.type != "cpu" or _attention_weights(hooked) <= _MOST_DISTILLED_ON_CPU


def _attention_weights(hooked: HookedModel) -> int:
    """As many as the intact model has, so that the answer is the same before and after an edit."""
    return sum(4 * hooked.d_model * layer.original_count * layer.d_head for layer in hooked.layers)


def _backward_tokens(hooked: HookedModel) -> int:
    """A large model keeps a CPU busy with a smaller batch, and the batch's activations are its peak of memory."""
    return BATCH_TOKENS if ends_by_distilling(hooked) else BATCH_TOKENS // 2


def require_room(hooked: HookedModel, tokens: int, context: int, fit: Fit) -> None:
    """Refuse a fit that cannot be held in memory, with a setting that could."""
    row = 4 * hooked.d_model
    for_tokens = _ROWS_A_TOKEN * row * tokens
    if ends_by_distilling(hooked) or not has_rope(hooked):
        context = joined_length(hooked, context)
    for_backward = _ROWS_A_BACKWARD_TOKEN * row * len(hooked.layers) * max(_backward_tokens(hooked), context)
    # Gradients, Adam's two moments, and the copy that a stage falls back on.
    for_descent = 16 * _attention_weights(hooked) * ends_by_distilling(hooked)
    # Two matrices a layer. What is worked out from them, in float64, stays on the CPU.
    for_statistics = (32 if hooked.device.type == "cpu" else 8) * hooked.d_model**2 * len(hooked.layers)
    fixed = for_backward + for_statistics + for_descent * (fit == Fit.FULL)
    spare = free_memory(hooked.device) - fixed
    if spare > 0:
        remedy = f"try {spare / for_tokens:.0%} of the --tokens"
    else:
        remedy = (
            "try --fit quick" if spare + for_descent > 0 else "try a shorter --context, or a larger machine"
        )
    require_memory(fixed + for_tokens, hooked.device, f"fitting on {tokens:,} tokens", remedy)


@dataclass(frozen=True)
class Fitter:
    task: Task
    calibration: Calibration
    seed: int
    journal: Journal
    fast: MatmulPrecision

    @property
    def measured_batches(self) -> list[Batch]:
        """Those that statistics are taken on. One prediction an example is a weak signal, and needs more."""
        hooked = self.task.hooked
        # Under RoPE a position does not show in them, so the long windows would only cost memory.
        return self.calibration.sample(
            hooked, _MEASURED_TOKENS * self._effort, _backward_tokens(hooked), long=not has_rope(hooked)
        )

    @property
    def _effort(self) -> int:
        return 1 if self.task.per_token else 3

    def apply(self, plan: Plan, fit: Fit, stage: str = "edit", *, far: bool = False) -> None:
        """Edit the model, which must still be intact. `stage` names this fit in the journal."""
        hooked = self.task.hooked
        if fit == Fit.NONE:
            apply_plan(hooked, plan)
            return
        with self.fast():
            steps = _LAYER_STEPS * self._effort
            far_steps = _FAR_FACTOR * steps * (_ROPE_FACTOR if has_rope(hooked) else 1)
            layer_schedule = Schedule(far_steps, _FAR_RATES) if far else Schedule(steps, _LAYER_RATES)
            teacher = fit_layerwise(
                hooked,
                plan,
                self.calibration,
                layer_schedule if fit == Fit.FULL else None,
                self.seed,
                self.journal,
                stage,
            )
            if fit == Fit.FULL and ends_by_distilling(hooked):
                parameters = all_attention_parameters(hooked)
                distil(self.task, parameters, teacher, None, _RATE, self.journal, f"{stage}-whole")
