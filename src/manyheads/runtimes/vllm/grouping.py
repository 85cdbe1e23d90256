"""Sort a model's stripes into vLLM's cache groups.

All groups draw pages of one size from one pool, so whatever a group leaves empty in its page is lost, for as many
tokens as the group keeps. The stripes are therefore packed into pages as into bins, with the longest-lived first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import ceil

from manyheads.modeling.pages import Address, Stripe

MOST_GROUPS = 16  # each costs a block table, and some work of the scheduler in every step
_SPARE_TOKENS = 32  # a group's first block, and the parts of blocks at both ends of a window
_SIZE_STEP = 1.01


@dataclass(frozen=True)
class Grouping:
    size: int  # of every page, in bytes a token
    lifetimes: list[int]  # of each group
    addresses: list[list[Address]]  # of each rank's stripes

    def held_bytes(self, context: int) -> int:
        """About what one request holds on each rank."""
        return self.size * sum(min(lifetime + _SPARE_TOKENS, context) for lifetime in self.lifetimes)


def group_stripes(ranks: Sequence[Sequence[Stripe]], context: int) -> Grouping:
    """The grouping in which a request of `context` tokens holds least.

    `ranks` has the stripes of each tensor-parallel process. They share the block tables, and so the groups.
    """
    total = max(sum(stripe.size for stripe in stripes) for stripes in ranks)
    size = max(total // MOST_GROUPS, *(stripe.size for stripes in ranks for stripe in stripes))
    choices = [_filled(ranks, total)]
    while size < total:
        choices.append(_filled(ranks, size))
        size = ceil(size * _SIZE_STEP)
    return min(
        (choice for choice in choices if len(choice.lifetimes) <= MOST_GROUPS),
        key=lambda choice: (choice.held_bytes(context), len(choice.lifetimes)),
    )


def _filled(ranks: Sequence[Sequence[Stripe]], size: int) -> Grouping:
    """Each stripe goes into the first page of `size` that has room for it."""
    fullest, lifetimes, addresses = 0, [], []
    for stripes in ranks:
        used: list[int] = []
        lasting: list[int] = []
        placed = [Address(0, 0)] * len(stripes)
        for index in sorted(range(len(stripes)), key=stripes.__getitem__, reverse=True):
            stripe = stripes[index]
            if not stripe.size:
                continue
            group = next(
                (group for group, taken in enumerate(used) if taken + stripe.size <= size), len(used)
            )
            if group == len(used):
                used.append(0)
                lasting.append(stripe.lifetime)
            placed[index] = Address(group, used[group])
            used[group] += stripe.size
        fullest = max(fullest, *used)
        lifetimes.append(lasting)
        addresses.append(placed)
    return Grouping(fullest, [max(group) for group in zip_longest(*lifetimes, fillvalue=0)], addresses)
