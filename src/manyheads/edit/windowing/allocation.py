"""Spend a budget of cache on the KV heads, going by a model of the loss that is built from measured effects.

Text costs the divergence from the unchanged model, which is half the square of the change in log-probability. An
answer costs its negative log-probability, with the effects of all heads added up in its log-odds. So heads that
can stand in for each other are cheap only until the last ones are reached.
"""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import softplus

from manyheads.edit.windowing.effects import Effects
from manyheads.edit.windowing.options import Choice, Options
from manyheads.edit.windowing.settings import WindowSettings

# The costs are worked out again after this share of the KV heads has moved.
_MOVED_AT_ONCE = 1 / 64


def allocate(effects: Effects, options: Options, share: float, settings: WindowSettings) -> Choice:
    """The windows that keep at most `share` of the cache at the least estimated loss, by greedy exchanges."""
    loss = LossModel.of(effects, settings)
    choice = _shrunk(options.unchanged(), loss, options, share)
    for extra in settings.exchanges:
        choice = _grown(choice, loss, options, share + extra)
        choice = _shrunk(choice, loss, options, share)
    return _grown(choice, loss, options, share)


@dataclass(frozen=True)
class LossModel:
    effects: Effects
    own_cost: Float[Tensor, "kv_heads options"]  # the part that does not depend on other heads
    interaction_weight: float
    answer_weights: Float[Tensor, " answers"]

    @classmethod
    def of(cls, effects: Effects, settings: WindowSettings) -> "LossModel":
        needles = int(effects.is_needle.sum())
        quotes = len(effects.is_needle) - needles
        answer_weights = torch.where(
            effects.is_needle,
            settings.needle_weight / max(1, needles),
            settings.quote_weight / max(1, quotes),
        )
        tokens = max(1, len(effects.on_text) * settings.run_length)
        divergence = effects.on_text.square().sum(0) / (2 * tokens)
        unrest = torch.tensordot(answer_weights, effects.on_answers.square(), 1)
        return cls(
            effects, divergence + settings.caution * unrest, settings.interaction / tokens, answer_weights
        )

    def move_costs(self, choice: Choice) -> Float[Tensor, "kv_heads options"]:
        """The change in the loss if one KV head took another option."""
        on_text, on_answers = self.effects.on_text, self.effects.on_answers
        interaction = (on_text * _of_other_heads(on_text, choice)).sum(0)
        log_odds = self.effects.log_odds[:, None, None] + _of_other_heads(on_answers, choice) + on_answers
        answers = torch.tensordot(self.answer_weights, softplus(-log_odds), 1)
        costs = self.own_cost + self.interaction_weight * interaction + answers
        return costs - costs.gather(1, choice[:, None])


def _of_other_heads(
    effects: Float[Tensor, "rows kv_heads options"], choice: Choice
) -> Float[Tensor, "rows kv_heads 1"]:
    own = effects[:, torch.arange(len(choice)), choice]
    return (own.sum(1, keepdim=True) - own)[..., None]


def _shrunk(choice: Choice, loss: LossModel, options: Options, share: float) -> Choice:
    """Take the moves that cost least for the cache that they free, until the budget is met."""
    choice = choice.clone()
    while not options.fits(choice, share):
        freed = options.shares.gather(1, choice[:, None]) - options.shares
        prices = torch.where(freed > 0, loss.move_costs(choice) / freed, torch.inf)
        moves = _best_moves(prices, below=torch.inf)
        assert moves, "call require_reachable first"
        for kv_head, option in moves:
            if not options.fits(choice, share):
                choice[kv_head] = option
    return choice


def _grown(choice: Choice, loss: LossModel, options: Options, share: float) -> Choice:
    """Take the moves that gain most for the cache that they need, while any fits the budget."""
    choice = choice.clone()
    while True:
        needed = options.shares - options.shares.gather(1, choice[:, None])
        allowed = (needed > 0) & options.fitting_moves(choice, share)
        moves = _best_moves(torch.where(allowed, loss.move_costs(choice) / needed, torch.inf), below=0)
        if not moves:
            return choice
        for kv_head, option in moves:
            if options.fitting_moves(choice, share)[kv_head, option]:
                choice[kv_head] = option


def _best_moves(prices: Float[Tensor, "kv_heads options"], below: float) -> list[tuple[int, int]]:
    price, option = prices.min(1)
    cheapest = price.argsort(stable=True)[: math.ceil(_MOVED_AT_ONCE * len(price))]
    return [(kv_head, int(option[kv_head])) for kv_head in cheapest.tolist() if price[kv_head] < below]
