"""A model of the loss under any choice of options, built from the measured effects.

Rounding is noise, so its costs add up over the heads. With bits on offer, only heads that hardly use their far past
drop it, and their costs are added up too. Without, many heads drop it at once, and what they do together counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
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
    joint: "JointDrops | None"

    @classmethod
    def of(cls, kinds: Sequence[Effects], options: Options, settings: WindowSettings) -> "LossModel":
        """`kinds` holds each kind of document's effects, by KV head and with log-odds of a model that drops nothing."""
        effects, pricing = Effects.joined(kinds), settings.pricing
        costs = effects.divergence(pricing)
        if options.has_bits:
            # What the far past is worth depends on the text, and a few bits are cheap insurance.
            costs[..., 0] = torch.stack([kind.divergence(pricing)[..., 0] for kind in kinds]).amax(0)
            pricing = replace(pricing, needle_weight=settings.needle_weight_with_bits)
        costs += effects.answer_cost(pricing)
        if options.has_bits:
            costs[..., 0] *= settings.drop_factor
        own_cost = torch.stack([_own_cost(costs, options.windows, keep) for keep in options.keeps], 1)
        return cls(own_cost, None if options.has_bits else JointDrops.of(effects, options, settings))

    def move_costs(self, choice: Choice) -> Float[Tensor, "kv_heads options"]:
        """The change in the loss if one KV head took another option."""
        costs = self.own_cost if self.joint is None else self.own_cost + self.joint.costs(choice)
        return costs - costs.gather(1, choice[:, None])


@dataclass(frozen=True)
class JointDrops:
    """The effects of all heads are added up in each answer's log-odds, so heads that can stand in for each other are
    cheap only until the last of them is reached."""

    on_text: Float[Tensor, "runs kv_heads options"]
    on_answers: Float[Tensor, "answers kv_heads options"]
    log_odds: Float[Tensor, " answers"]
    answer_weights: Float[Tensor, " answers"]
    text_weight: float

    @classmethod
    def of(cls, effects: Effects, options: Options, settings: WindowSettings) -> "JointDrops":
        # Keeping everything changes nothing, and takes one more column, of zeros.
        columns = [options.windows.index(keep.window) if keep.window else -1 for keep in options.keeps]
        on_text, on_answers = (
            pad(part[..., 0], (0, 1))[..., columns] for part in (effects.on_text, effects.on_answers)
        )
        tokens = max(1, len(on_text) * settings.pricing.run_length)
        weights = effects.answer_weights(settings.pricing)
        return cls(on_text, on_answers, effects.log_odds, weights, settings.interaction / tokens)

    def costs(self, choice: Choice) -> Float[Tensor, "kv_heads options"]:
        on_text = (self.on_text * _of_other_heads(self.on_text, choice)).sum(0)
        log_odds = self.log_odds[:, None, None] + _of_other_heads(self.on_answers, choice) + self.on_answers
        return self.text_weight * on_text + torch.tensordot(self.answer_weights, softplus(-log_odds), 1)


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
    effects: Float[Tensor, "rows kv_heads options"], choice: Choice
) -> Float[Tensor, "rows kv_heads 1"]:
    own = effects[:, torch.arange(len(choice)), choice]
    return (own.sum(1, keepdim=True) - own)[..., None]
