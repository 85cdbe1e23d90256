"""A model of the loss under any choice of options, built from the measured effects.

Rounding is noise, so its costs add up over the heads. Dropping is not: the effects of all heads that drop are added
up in each answer's log-odds, so heads that can stand in for each other are cheap only until the last is reached.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad, softplus

from manyheads.analysis.far_past.changes import KEY_WIDTHS, VALUE_WIDTHS
from manyheads.analysis.far_past.effects import Effects
from manyheads.edit.windowing.options import Choice, Options
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.modeling.packing import ERROR
from manyheads.plan import Keep


@dataclass(frozen=True)
class LossModel:
    own_cost: Float[Tensor, "kv_heads options"]  # the part that does not depend on other heads
    # The effects of dropping beyond each window. One more column, of zeros, is for the options that drop nothing.
    on_text: Float[Tensor, "runs kv_heads drops"]
    on_answers: Float[Tensor, "answers kv_heads drops"]
    drop_of_option: Int[Tensor, " options"]
    log_odds: Float[Tensor, " answers"]
    answer_weights: Float[Tensor, " answers"]
    interaction_weight: float

    @classmethod
    def of(cls, kinds: Sequence[Effects], options: Options, settings: WindowSettings) -> "LossModel":
        """`kinds` holds each kind of document's effects, by KV head and with log-odds of a model that drops nothing."""
        effects, pricing = Effects.joined(kinds), settings.pricing
        costs = effects.divergence(pricing)
        if options.has_bits:
            # What the far past is worth depends on the text, and a few bits are cheap insurance.
            costs[..., 0] = torch.stack([kind.divergence(pricing)[..., 0] for kind in kinds]).amax(0)
        costs += effects.answer_cost(pricing)
        windows = options.windows
        drops = [
            windows.index(keep.window) if keep.window and not keep.bits else -1 for keep in options.keeps
        ]
        return cls(
            torch.stack([_own_cost(costs, windows, keep) for keep in options.keeps], 1),
            pad(effects.on_text[..., 0], (0, 1)),
            pad(effects.on_answers[..., 0], (0, 1)),
            torch.tensor(drops),
            effects.log_odds,
            effects.answer_weights(pricing),
            settings.interaction / max(1, len(effects.on_text) * pricing.run_length),
        )

    def move_costs(self, choice: Choice) -> Float[Tensor, "kv_heads options"]:
        """The change in the loss if one KV head took another option."""
        drops = self.drop_of_option[choice]
        interaction = (self.on_text * _of_other_heads(self.on_text, drops)).sum(0)
        log_odds = self.log_odds[:, None, None] + _of_other_heads(self.on_answers, drops) + self.on_answers
        answers = torch.tensordot(self.answer_weights, softplus(-log_odds), 1)
        costs = self.own_cost + (self.interaction_weight * interaction + answers)[:, self.drop_of_option]
        return costs - costs.gather(1, choice[:, None])


def _own_cost(costs: Float[Tensor, "kv_heads windows ways"], windows: list[int], keep: Keep) -> Tensor:
    if keep.window is None:
        return costs.new_zeros(len(costs))
    ways = costs[:, windows.index(keep.window)]
    if keep.bits is None:
        return ways[:, 0]
    of_keys, of_values = ways[:, 1:].split([len(KEY_WIDTHS), len(VALUE_WIDTHS)], 1)
    return _at_width(of_keys, KEY_WIDTHS, keep.bits[0]) + _at_width(of_values, VALUE_WIDTHS, keep.bits[1])


def _at_width(costs: Float[Tensor, "kv_heads widths"], widths: Sequence[int], width: int) -> Tensor:
    """Beyond the measured widths, a cost falls with the rounding's noise. A lucky sample never makes fewer bits
    look cheaper for their noise than more, so each cost is at least what the next width implies."""
    noise = costs.new_tensor([ERROR[each] / (1 - ERROR[each]) for each in (*widths, width)])
    per_noise = costs / noise[:-1]
    return noise[-1] * per_noise[:, min(width, widths[-1]) - widths[0] :].amax(1)


def _of_other_heads(
    effects: Float[Tensor, "rows kv_heads drops"], drops: Int[Tensor, " kv_heads"]
) -> Float[Tensor, "rows kv_heads 1"]:
    own = effects[:, torch.arange(len(drops)), drops]
    return (own.sum(1, keepdim=True) - own)[..., None]
