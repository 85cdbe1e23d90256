"""How much work an analysis is, in tokens that pass forward through the model. A backward pass counts as two."""

from collections.abc import Sequence

from manyheads.analysis.circuits.assembly import CircuitOptions
from manyheads.data.prompts import TokenizedPrompt
from manyheads.evaluation.estimate import operations_a_token
from manyheads.models.model import HookedModel

_PATCHED_SHARE = 0.5  # a patch runs from its own layer up
_CIRCUIT_PASSES = 12  # scoring the edges on half of the prompts, and running the circuits on the rest
_REFINING_PROMPTS = 900  # a few dozen steps on a dozen prompts, forward and back
_PROBE_TOKENS = 2048


def trace_workload(
    hooked: HookedModel, prompts: Sequence[TokenizedPrompt], *, by_position: bool, edges: bool
) -> float:
    tokens = sum(len(prompt.example) for prompt in prompts)
    work = float(tokens)
    nodes = len(hooked.heads) + len(hooked.layers)
    for prompt in prompts:
        if prompt.corrupt:
            # In a causal model, a patch changes nothing before its own position.
            changed = len(prompt.example) - (prompt.shared_prefix if hooked.causal else 0)
            patched = changed
            if by_position:
                patched += changed * changed // (2 if hooked.causal else 1)
            work += _PATCHED_SHARE * nodes * patched
    if edges:
        work += _CIRCUIT_PASSES * tokens + _REFINING_PROMPTS * tokens / len(prompts)
    return work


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
    return 2 * tokens + _PROBE_TOKENS + on_weights
