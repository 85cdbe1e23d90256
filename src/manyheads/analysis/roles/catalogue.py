"""Every role and statistic of the census, in the order in which they are shown."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Description:
    title: str
    meaning: str  # what the score is


ROLES = {
    "previous_token": Description("Previous token", "Mean attention to the token before, on random tokens."),
    "next_token": Description("Next token", "Mean attention to the token after, on random tokens."),
    "fixed_offset": Description(
        "Fixed offset", "Mean attention at the best single offset other than one, on random tokens."
    ),
    "duplicate_token": Description(
        "Duplicate token",
        "In a random run said twice, the second copy's attention to the same token in the first.",
    ),
    "induction": Description(
        "Induction",
        "In a random run said twice, the second copy's attention to the token that came next in the first.",
    ),
    "rare_token": Description(
        "Rare token", "How often the largest weight falls on one of the sentence's two rarest tokens."
    ),
    "sink": Description("Sink", "Mean attention to the first token and to separators."),
    "idle": Description(
        "Idle",
        "How much its output varies, against the residual stream. Low, with an importance near zero, is idle.",
    ),
}

# These say that a head rests, not that it has a job.
RESTING = ("sink", "idle")

STATISTICS = {
    "confidence": Description("Confidence", "The mean of each query's largest weight."),
    "entropy": Description("Entropy", "The mean entropy of a query's weights, in nats."),
    "distance": Description("Distance", "How many tokens away it looks, on average."),
}
