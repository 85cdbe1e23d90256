"""Make up for an edit: layer by layer, and then on the whole model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from torch import nn

from manyheads.compute.memory import free_memory, require_memory
from manyheads.compute.precision import BFloat16Matmul, MatmulPrecision, has_native_bfloat16
from manyheads.edit.calibration.additions import joined_length
from manyheads.edit.calibration.batches import Calibration, Split, calibrate
from manyheads.edit.fit.distillation import distil
from manyheads.edit.fit.layerwise import Reshape, Schedule, fit_layerwise, reshape_layers
from manyheads.edit.journal import Journal
from manyheads.edit.pipeline import Job
from manyheads.edit.settings import Effort, FitSettings
from manyheads.evaluation.estimate import ROWS_A_BACKWARD_TOKEN
from manyheads.evaluation.task import Task
from manyheads.models.batch import Batch, Example
from manyheads.models.hooks.replay import Replay, blocks_of
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.models.weights.rotary import has_rope
from manyheads.models.weights.views import all_attention_parameters
from manyheads.progress import track

# What the closed form needs where a distillation follows: tokens for each input of a regression, and batches.
_RIDGE_TOKENS_AN_INPUT = 32
_FEWEST_RIDGE_BATCHES = 48
_ROWS_A_TOKEN = 10  # what one layer's fit holds, in vectors as wide as the model
_LARGE_ON_A_CPU = 2**27  # attention weights


@dataclass(frozen=True)
class Fitter:
    task: Task
    calibration: Calibration
    seed: int
    settings: FitSettings
    journal: Journal
    fast: MatmulPrecision

    @classmethod
    def for_job(cls, job: Job, settings: FitSettings) -> "Fitter":
        """Make the batches that a fit runs on."""
        task, corpus, seed = Task(job.hooked), job.text.corpus, job.seed
        fast = choose_precision(task, corpus.examples or corpus.held_out, seed, settings)
        calibration = calibrate(
            Task(job.intact), corpus, job.text.own_tokens, seed, settings, job.journal, fast
        )
        return cls(task, calibration, seed, settings, job.journal, fast)

    def statistics_batches(self) -> list[Batch]:
        """The batches that heads are chosen or grouped on."""
        hooked, settings = self.task.hooked, self.settings
        tokens = settings.statistics_tokens * (1 if self.task.per_token else settings.classifier_factor)
        if hooked.medium == Medium.SOUND:
            return self.calibration.fitting  # the decoder has few tokens for all the encoder's frames
        # Under RoPE a position does not show in the statistics, so the long passages would only cost memory.
        return self.calibration.sample(hooked, tokens, _backward_tokens(hooked), long=not has_rope(hooked))

    def fit(self, reshape: Reshape, effort: Effort, stage: str = "edit", *, merging: bool = False) -> None:
        """Edit the model, which must still be intact, and make up for it. `stage` names this fit in the journal."""
        hooked, settings = self.task.hooked, self.settings
        if effort == Effort.NONE:
            reshape_layers(hooked, reshape)
            return
        schedule = self._schedule(merging) if effort != Effort.QUICK else None
        batches = self.calibration.split(hooked)
        with self.fast():
            if schedule is None or effort == Effort.LAYERS:
                fit_layerwise(hooked, reshape, batches, schedule, self.journal, stage)
                return
            count = self._layerwise_batches(schedule)
            # The intact model reads the batches that only the distillation uses, while it is still intact.
            others = track(batches.fitting[count:], "Reading the text")
            passes = [None if batch is None else Replay(hooked, batch).completed() for batch in others]
            first = Split(batches.fitting[:count], batches.checking)
            teacher = fit_layerwise(hooked, reshape, first, schedule, self.journal, stage)
            teacher = Split(teacher.fitting + passes, teacher.checking)
            parameters = all_attention_parameters(hooked) + self.other_parameters()
            rate = settings.embedding_rate if hooked.embeds_text else settings.attention_rate
            distil(self.task, parameters, teacher, None, rate, settings, self.journal, f"{stage}-whole")

    def other_parameters(self) -> list[nn.Parameter]:
        """What a full fit trains beside the attention: an embedding model's MLPs and norms.

        A whole vector has to come out right, and not just its best class. The heads that remain cannot do that alone.
        """
        hooked = self.task.hooked
        if not hooked.embeds_text:
            return []
        attention = set(all_attention_parameters(hooked))
        return [each for block in blocks_of(hooked) for each in block.parameters() if each not in attention]

    def _layerwise_batches(self, schedule: Schedule) -> int:
        """How many the layers are fitted on. A causal model's distillation needs no more than a fair start."""
        hooked = self.task.hooked
        if hooked.kind != Kind.CAUSAL:
            return len(self.calibration.fitting)
        for_ridge = max(_FEWEST_RIDGE_BATCHES, _RIDGE_TOKENS_AN_INPUT * hooked.d_model // BATCH_TOKENS)
        return max(for_ridge, schedule.steps if schedule.rates else 0)

    def _schedule(self, merging: bool) -> Schedule:
        hooked, settings = self.task.hooked, self.settings
        steps = settings.layer_steps * (1 if self.task.per_token else settings.classifier_factor)
        rates = settings.layer_rates
        gain = None
        if merging and hooked.kind == Kind.CAUSAL:
            steps = round(steps * settings.whitened_merge_step_factor)
            rates = settings.merge_rates
            gain = settings.layer_whitened_gain
        elif merging:
            steps *= settings.merge_step_factor
            rates = settings.merge_rates
        elif (hooked.kind == Kind.CAUSAL or hooked.embeds_text) and settings.effort == Effort.FULL:
            rates = ()  # after pruning, the closed form and the distillation do the work
        steps = min(steps, settings.most_layer_passes * len(self.calibration.fitting))
        return Schedule(steps, rates, settings.layer_momentum, gain, self.seed)


def choose_precision(
    task: Task, examples: Sequence[Example], seed: int, settings: FitSettings
) -> MatmulPrecision:
    """bfloat16 products where the CPU has them and this model proves not to mind, and otherwise exact ones."""
    if not has_native_bfloat16(task.hooked.device):
        return nullcontext
    batch = task.hooked.batches(task.with_targets(examples[:8], seed))[0]
    exact = task.outputs(batch)
    with BFloat16Matmul():
        noise = task.distribution.divergence(exact, task.outputs(batch)).mean()
    return BFloat16Matmul if noise < settings.tolerable_noise else nullcontext


def require_room(hooked: HookedModel, tokens: int, context: int, settings: FitSettings) -> int:
    """The bytes that a fit needs. It is refused if they are not free, with a setting that would fit."""
    row = 4 * hooked.d_model
    distils = settings.effort == Effort.FULL
    for_tokens = _ROWS_A_TOKEN * row * tokens
    if distils or not has_rope(hooked):
        context = joined_length(hooked, context, settings)
    backward_tokens = max(_backward_tokens(hooked), context)
    for_backward = ROWS_A_BACKWARD_TOKEN * row * len(hooked.layers) * backward_tokens
    # Gradients, Adam's two moments, and the copy that a stage falls back on.
    for_optimizer = 16 * _attention_weights(hooked) if distils else 0
    if hooked.embeds_text:
        for_optimizer *= 3  # the MLPs are trained too
    # Two matrices a layer. What is worked out from them, in float64, stays on the CPU.
    for_statistics = (32 if hooked.device.type == "cpu" else 8) * hooked.d_model**2 * len(hooked.layers)
    fixed = for_backward + for_statistics + for_optimizer
    spare = free_memory(hooked.device) - fixed
    if spare + for_optimizer > for_tokens:
        remedy = "--fit layers needs less, since it leaves out the steps on the whole model"
    elif spare > 0:
        remedy = f"try {spare / for_tokens:.0%} of the --tokens"
    elif spare + for_optimizer > 0:
        remedy = "try --fit quick"
    else:
        remedy = "try a shorter --context, or a larger machine"
    require_memory(fixed + for_tokens, hooked.device, f"fitting on {tokens:,} tokens", remedy)
    return fixed + for_tokens


def _attention_weights(hooked: HookedModel) -> int:
    """As many as the intact model has, so that the answer is the same before and after an edit."""
    return sum(4 * hooked.d_model * layer.original_count * layer.d_head for layer in hooked.layers)


def _backward_tokens(hooked: HookedModel) -> int:
    """A large model keeps a CPU busy with a smaller batch, and the batch's activations are its peak of memory."""
    is_large = hooked.device.type == "cpu" and _attention_weights(hooked) > _LARGE_ON_A_CPU
    return BATCH_TOKENS // 2 if is_large else BATCH_TOKENS
