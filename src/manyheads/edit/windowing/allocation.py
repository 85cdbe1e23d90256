"""Spend a budget of cache on the KV heads, at the least estimated loss."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.edit.windowing.loss import LossModel
from manyheads.edit.windowing.options import Choice, Options
from manyheads.edit.windowing.settings import WindowSettings

# The costs are worked out again after this share of the KV heads has moved.
_MOVED_AT_ONCE = 1 / 64


def allocate(loss: LossModel, options: Options, share: float, settings: WindowSettings) -> Choice:
    """Options that keep at most `share` of the cache, by greedy exchanges."""
    choice = _shrunk(options.unchanged(), loss, options, share)
    for extra in settings.exchanges:
        choice = _grown(choice, loss, options, share * (1 + extra))
        choice = _shrunk(choice, loss, options, share)
    return _grown(choice, loss, options, share)


def smallest_acceptable(
    acceptable: Callable[[Choice], bool], loss: LossModel, options: Options, settings: WindowSettings
) -> Choice:
    """Bisect over the share of the cache. Where no try is acceptable, every head stays as it is."""
    best = options.unchanged()
    least = options.least_share()
    failing, passing = least / settings.closest_ratio, 1.0
    while passing / failing > settings.closest_ratio:
        share = math.sqrt(failing * passing)
        choice = allocate(loss, options, max(least, share), settings)
        if acceptable(choice):
            best, passing = choice, share
        else:
            failing = share
    return best


def _shrunk(choice: Choice, loss: LossModel, options: Options, share: float) -> Choice:
    """Take the moves that cost least for the cache that they free, until the budget is met."""
    choice = choice.clone()
    while not options.fits(choice, share):
        freed = -options.growth(choice)[0]
        prices = torch.where(options.allowed & (freed > 0), loss.move_costs(choice) / freed, torch.inf)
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
        growth = options.growth(choice)
        fitting = (growth <= options.room(choice, share)[:, None, None]).all(0)
        allowed = options.allowed & fitting & (growth[0] > 0)
        moves = _best_moves(torch.where(allowed, loss.move_costs(choice) / growth[0], torch.inf), below=0)
        if not moves:
            return choice
        for kv_head, option in moves:
            if (growth[:, kv_head, option] <= options.room(choice, share)).all():
                choice[kv_head] = option


def _best_moves(prices: Float[Tensor, "kv_heads options"], below: float) -> list[tuple[int, int]]:
    price, option = prices.min(1)
    cheapest = price.argsort(stable=True)[: math.ceil(_MOVED_AT_ONCE * len(price))]
    return [(kv_head, int(option[kv_head])) for kv_head in cheapest.tolist() if price[kv_head] < below]
