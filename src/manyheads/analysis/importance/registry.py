"""Every way to rank heads. This file imports no torch, so `--help` can list them.

To add one, write a module here with a function from a `Ranker` to each head's score, and add its line to `METHODS`.
"""

from dataclasses import dataclass

from manyheads.errors import ManyheadsError


@dataclass(frozen=True)
class Method:
    title: str
    meaning: str  # `{}` stands for what replaces an ablated head's output
    score: str  # `module:function` in this package
    ablates: bool = False  # so `--ablation` applies
    needs_text: bool = True  # and a task head to make predictions on it
    needs_weights: bool = False  # so the model's family must be known
    lowest_first: bool = False
    by_head: bool = False  # it runs the model again for each head, and not once backward
    text_passes: float = 3.0  # otherwise: one forward, and one backward that counts as two

    def passes(self, heads: int) -> float:
        """About how many forward passes over the text it costs. A pass for one head starts at that head's layer."""
        return 1 + heads / 2 if self.by_head else self.text_passes * self.needs_text


DEFAULT_METHOD = "fisher"

METHODS = {
    "fisher": Method(
        "Fisher",
        "An estimate of the divergence, in nats a prediction, when the head is ablated to {}.",
        "fisher:fisher",
        ablates=True,
        text_passes=4.0,
    ),
    "ablation": Method(
        "Ablation",
        "The divergence, in nats a prediction, when the head is ablated to {}.",
        "ablation:ablation",
        ablates=True,
        by_head=True,
    ),
    "solo": Method(
        "Solo",
        "The divergence, in nats a prediction, when the layer's other heads are ablated to {}; low means it suffices.",
        "ablation:solo",
        ablates=True,
        lowest_first=True,
        by_head=True,
    ),
    "michel": Method(
        "Michel", "The mean absolute gradient at the head's gate, normalised in each layer.", "michel:michel"
    ),
    "lrp": Method(
        "LRP",
        "The mean absolute relevance of the head's output to the top logit.",
        "lrp:lrp",
        needs_weights=True,
    ),
    "ov-norm": Method(
        "OV norm",
        "The Frobenius norm of the head's OV map, from the weights alone.",
        "ov_norm:ov_norm",
        needs_text=False,
        needs_weights=True,
    ),
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise ManyheadsError(f"there is no method {name!r}; the methods are {', '.join(METHODS)}")
    return METHODS[name]


def statistic_name(method: str) -> str:
    """The key of a method's scores in a census."""
    return method.replace("-", "_")
