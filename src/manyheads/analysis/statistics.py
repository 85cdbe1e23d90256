"""The numbers that a census gives for every head beside its roles, and those that are read from patterns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from manyheads.analysis.importance.registry import DEFAULT_METHOD, METHODS, statistic_name
from manyheads.analysis.reduction import PatternView, Target, Term
from manyheads.data.tokenizing import Tokenizing


@dataclass(frozen=True)
class Statistic:
    title: str
    meaning: str
    unit: str | None = None
    logarithmic: bool = False  # its values span orders of magnitude
    in_page: bool = True


_STATISTICS = {
    "far_past": Statistic(
        "Far past",
        "The loss, on text and on recall, if this head alone saw only the first 4 and the last 32 tokens. This is a "
        "first-order estimate: trust the order, since the largest can be many times too high.",
        "nats",
        logarithmic=True,
    ),
    "confidence": Statistic("Confidence", "The mean of each query's largest weight."),
    "entropy": Statistic("Entropy", "The mean entropy of a query's weights, in nats."),
    "distance": Statistic("Distance", "How many tokens, patches or frames away it looks, on average."),
    "reach": Statistic(
        "Reach",
        "How many recent tokens it needs to see, beside the first few, to keep 90% of its attention on 95% of queries.",
        "tokens",
        logarithmic=True,
        # Beside the far past it would mislead: an idle head that spreads its attention has the longest reach.
        in_page=False,
    ),
    "output_size": Statistic(
        "Output size", "The root mean square of what it writes, less its mean, against the residual stream."
    ),
    "ov_copying": Statistic(
        "OV copying", "From -1 to 1: how far attending to a token raises that same token's logit."
    ),
    "direct_effect": Statistic(
        "Direct effect",
        "What it adds directly to the right answer's logit over the wrong one's, on your prompts.",
    ),
    "patch_effect": Statistic(
        "Patch effect",
        "How much of that logit difference is lost when its output comes from the corrupted prompt.",
    ),
}


def all_statistics() -> dict[str, Statistic]:
    """Every statistic that a census can hold. The default method's scores are its `importance` instead."""
    return _STATISTICS | {
        statistic_name(name): Statistic(method.title, method.meaning.format("the mean"))
        for name, method in METHODS.items()
        if name != DEFAULT_METHOD
    }


def pattern_statistics(view: PatternView, separators: Tensor) -> Iterator[tuple[str, Term]]:
    yield "confidence", Term(view.largest, 1 / view.choices, view.real)
    entropy = torch.special.entr(view.pattern).sum(-1)
    yield "entropy", Term(entropy, view.choices.log(), view.real)
    if view.layer.stack != "cross":
        distance = view.offset.abs().to(view.pattern)
        chance = (view.uniform() * distance).sum(-1)
        yield "distance", Term((view.pattern * distance).sum(-1), chance, view.real)
    sink = view.attention_to(sink_keys(view, separators))
    # A query that sees nothing but sinks has no choice.
    yield "sink", replace(sink, counted=sink.counted & (sink.chance < 1 - 1e-6).any(1))


def separator_ids(tokenizing: Tokenizing) -> Tensor:
    tokenizer = tokenizing.tokenizer
    named = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.cls_token_id, tokenizer.sep_token_id
    return torch.tensor([token for token in named if token is not None], dtype=torch.long)


def sink_keys(view: PatternView, separators: Tensor) -> Target:
    """The first token and the separators."""
    keys, _ = view.batch.keys(view.layer)
    return torch.isin(keys, separators.to(keys.device))[:, None] | (view.key_position == 0)
