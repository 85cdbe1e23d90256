"""How much work an analysis is, in tokens that pass forward through the model. A backward pass counts as two."""

from manyheads.analysis.circuits.assembly import CircuitOptions
from manyheads.evaluation.estimate import operations_a_token
from manyheads.models.model import HookedModel

_PROBE_TOKENS = 2048


def circuits_workload(hooked: HookedModel, tokens: int, context: int, options: CircuitOptions) -> float:
    heads, width = len(hooked.heads), hooked.d_model
    d_head = max(layer.d_head for layer in hooked.layers)
    # Each pair of heads meets in three products of their factors.
    composing = 3 * heads**2 * d_head**2 * width
    # The words go through each of a head's four factors.
    words = options.words or hooked.vocabulary_size
    seeking = 8 * len(options.heads or hooked.heads) * words * d_head * width
    copying = 2 * hooked.vocabulary_size * width**2 + 2 * heads * d_head * width**2
    on_weights = (composing + seeking + copying) / operations_a_token(hooked, context)
    first_block = words / len(hooked.layers)  # for the effective embeddings
    return 2 * tokens + _PROBE_TOKENS + first_block + on_weights
