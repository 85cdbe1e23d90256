"""How much work a trace is, in tokens that pass forward through the model. A backward pass counts as two."""

from collections.abc import Sequence

from manyheads.analysis.tracing.effects import Patches
from manyheads.data.prompts import TokenizedPrompt
from manyheads.models.model import HookedModel

_PATCHED_SHARE = 0.5  # a patch runs from its own layer up
_CIRCUIT_PASSES = 25  # scoring the edges on half of the prompts, and running the circuits of the curve
_REFINING_PROMPTS = 900  # a few dozen steps on a dozen prompts, forward and back


def trace_workload(
    hooked: HookedModel, prompts: Sequence[TokenizedPrompt], patches: Patches, *, edges: bool
) -> float:
    paired = [prompt for prompt in prompts if prompt.corrupt]
    whole = sum(len(prompt.example) for prompt in prompts) + 2 * sum(len(prompt.example) for prompt in paired)

    def rerun(prompt: TokenizedPrompt, position: int | None) -> int:
        """In a causal model, a patch changes nothing before its own position, and nothing in the shared prefix."""
        if position is None or (hooked.causal and position < prompt.shared_prefix):
            return 0
        return len(prompt.example) - (position if hooked.causal else 0)

    changed = sum(rerun(prompt, prompt.shared_prefix) for prompt in paired)
    singly = sum(sum(map(rerun, paired, place)) for place in patches.places(paired).values())
    nodes = len(hooked.heads) + len(hooked.layers)
    work = whole + _PATCHED_SHARE * nodes * len(patches.routes) * (changed + singly)
    return work + (whole + changed * (_CIRCUIT_PASSES + _REFINING_PROMPTS / len(paired)) if edges else 0)
