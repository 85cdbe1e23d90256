"""The step counts, rates and shares of the fit. They are passed down together, and recorded with the edit."""

from dataclasses import dataclass
from enum import StrEnum

from manyheads.errors import ManyheadsError

# The settings that only one kind of model uses.
FOR_EMBEDDINGS = ("wider_share", "embedding_rate")
FOR_IMAGES = ("collage_share",)


class Effort(StrEnum):
    NONE = "none"  # only change the shape
    QUICK = "quick"  # repair in closed form
    LAYERS = "layers"  # and take gradient steps on each layer by itself, which needs little memory
    FULL = "full"  # and on the whole model


@dataclass(frozen=True)
class FitSettings:
    """A rate is the size of one step as a share of its tensor's own size. Divergences are in nats a prediction."""

    effort: Effort = Effort.FULL
    tolerable_noise: float = 0.005  # the divergence that multiplying in bfloat16 may cause
    statistics_tokens: int = 6144  # that heads are chosen or grouped on
    classifier_factor: int = 3  # more of those, and more layer steps, with one prediction an example
    most_confidence: float = 0.8  # the statistics treat a causal model as never surer than this

    # The calibration text.
    check_share: float = 0.1  # is never fitted on, and decides whether a stage is kept
    most_check_tokens: int = 2048  # and never more than this
    # The next three are what a causal model's calibration gains, as shares of its prose.
    fact_share: float = 0.45  # short texts of its own that recall facts
    recall_share: float = 0.4  # long documents with needles and passages to quote
    repeat_share: float = 0.12  # random runs said twice, since prose hardly uses induction heads
    quick_repeat_share: float = 0.4  # the same where no gradient steps follow that could mend copying
    tokens_a_needle: int = 64  # in the recall documents
    own_share: float = 0.75  # the model's own prose, as a share of the user's
    continued_share: float = 0.25  # of the model's own prose goes on from the user's
    wrapped_share: float = 0.3  # of the rest is hard-wrapped
    start_share: float = 0.04  # is in very short passages with varied first tokens
    long_share: float = 0.3  # of the passages are joined into long ones
    causal_long_share: float = 0.15  # the same where the recall documents are long already
    most_joined_windows: int = 4
    most_joined_tokens: int = 1024
    jump_reach: int = 4  # how far a jump in the positions takes a joined passage, in its own lengths
    wider_share: float = 0.5  # what an embedding model's calibration gains, as a share of the user's text
    collage_share: float = 1.0  # the same for a vision model

    # Fitting layer by layer. Each rate is tried in turn, until one helps.
    layer_steps: int = 45
    layer_rates: tuple[float, ...] = (0.003,)
    merge_step_factor: int = 4  # merged heads must find new patterns, which takes more steps
    whitened_merge_step_factor: float = 1.5  # the same for a causal model, whose steps are whitened
    layer_whitened_gain: float = 8.0  # how much larger a whitened step may be
    merge_rates: tuple[float, ...] = (0.008, 0.002)
    layer_momentum: float = 0.6  # the usual 0.9 overshoots in so few steps
    most_layer_passes: int = 4  # over the text; more would learn it by heart

    # Distilling the whole model.
    distil_passes: int = 2  # over the text
    needle_weight: float = 3.0  # of a needle's answer, against any other token
    attention_rate: float = 0.002
    embedding_rate: float = 0.003  # for an embedding model, whose MLPs are trained too
    all_weights_rate: float = 0.0005  # for `heal --weights all`
    large_divergence: float = 0.2  # below this the steps shrink, or their noise would outweigh their gain
    huge_divergence: float = 0.6  # above this they grow in size and number, up to twice

    # Learning gates, for `--method gates`.
    gate_steps: int = 200
    gate_rate: float = 0.1
    gate_penalty: float = 20.0  # on missing the wanted count of open gates

    @property
    def takes_steps(self) -> bool:
        return self.effort in (Effort.LAYERS, Effort.FULL)

    @classmethod
    def of(cls, fit: "str | FitSettings") -> "FitSettings":
        """The settings for a value of `--fit`."""
        if isinstance(fit, FitSettings):
            return fit
        if fit not in list(Effort):
            raise ManyheadsError(f"--fit is none, quick, layers or full, not {fit!r}")
        return cls(Effort(fit))
