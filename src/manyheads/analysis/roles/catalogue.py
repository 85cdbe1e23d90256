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
    "syntactic": Description(
        "Syntactic",
        "For its best dependency relation, how often a word's most attended word is its partner.",
    ),
    "bracket": Description("Bracket matching", "A closing bracket's attention to its own opening one."),
    "coreference": Description(
        "Coreference", "How often a pronoun attends more to the right candidate than to the wrong one."
    ),
    "name_mover": Description(
        "Name mover",
        "On indirect-object prompts, how much it directly raises the right name's logit over the wrong name's.",
    ),
    "negative_name_mover": Description(
        "Negative name mover",
        "On indirect-object prompts, how much it directly lowers the right name's logit against the wrong name's.",
    ),
    "successor": Description(
        "Successor",
        "How often, of all the numbers, days, months or letters, it most raises the one after the one it was given.",
    ),
    "sink": Description("Sink", "Mean attention to the first token and to separators."),
    "idle": Description(
        "Idle",
        "How much its output varies, against the residual stream. Low, with an importance near zero, is idle.",
    ),
}

# These say that a head rests, not that it has a job.
RESTING = ("sink", "idle")

# A census holds those that apply to the model and were asked for.
STATISTICS = {
    "confidence": Description("Confidence", "The mean of each query's largest weight."),
    "entropy": Description("Entropy", "The mean entropy of a query's weights, in nats."),
    "distance": Description("Distance", "How many tokens away it looks, on average."),
    "output_size": Description(
        "Output size", "The root mean square of what it writes, less its mean, against the residual stream."
    ),
    "ov_norm": Description("OV norm", "The Frobenius norm of its OV map, from the weights alone."),
    "ov_copying": Description(
        "OV copying", "From -1 to 1: how far attending to a token raises that same token's logit."
    ),
    "ablation": Description("Ablation", "The divergence, in nats, when its output is replaced by its mean."),
    "solo": Description(
        "Solo",
        "The divergence, in nats, when it is the only head left in its layer. Low means that it suffices.",
    ),
    "michel": Description("Michel", "The mean absolute gradient at its gate, normalised in each layer."),
    "lrp": Description("LRP", "The mean absolute relevance of its output to the top logit."),
    "direct_effect": Description(
        "Direct effect",
        "What it adds directly to the right answer's logit over the wrong one's, on your prompts.",
    ),
    "patch_effect": Description(
        "Patch effect",
        "How much of that logit difference is lost when its output comes from the corrupted prompt.",
    ),
}
