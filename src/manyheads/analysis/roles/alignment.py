"""Cross-attention heads that follow the speech as the text is written (Radford et al. 2023)."""

from collections import defaultdict

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import avg_pool1d

from manyheads.analysis.inspection import Evidence, Findings
from manyheads.analysis.reduction import PatternView, by_head, watching_patterns
from manyheads.analysis.roles.evidence import MediaContext
from manyheads.models.layers import Layer
from manyheads.progress import track

_NEAR_FRAMES = 15  # 0.3 seconds, about a word
_THRESHOLD = 0.4


def alignment_role(context: MediaContext) -> Findings:
    hooked = context.hooked
    special = set(hooked.text_tokenizer.all_special_ids)
    totals: dict[Layer, Tensor] = {}
    counts: dict[Layer, int] = defaultdict(int)

    def add(view: PatternView) -> None:
        for pattern, example in zip(view.pattern, view.batch.examples, strict=True):
            words = [place for place, token in enumerate(example.targets or ()) if token not in special]
            if len(words) > 1:
                on_path = attention_on_best_path(pattern[:, words, : example.heard])
                totals[view.layer] = totals.get(view.layer, 0) + on_path.cpu()
                counts[view.layer] += len(words)

    layers = [layer for layer in hooked.layers if layer.stack == "cross"]
    for batch in track(context.batches, "Alignment"):
        with watching_patterns(layers, batch, add):
            hooked.run(batch)
    if not totals:
        context.measured.notes.append("Alignment heads were not measured: the model heard no words.")
    scores = by_head({layer: total / counts[layer] for layer, total in totals.items()})
    return {
        "alignment": {
            head: Evidence(score, None, _THRESHOLD, score >= _THRESHOLD) for head, score in scores.items()
        }
    }


def attention_on_best_path(pattern: Float[Tensor, "heads tokens frames"]) -> Float[Tensor, " heads"]:
    """The most attention that a path through the frames can gather, if it never goes back in time."""
    padded = torch.nn.functional.pad(pattern, (_NEAR_FRAMES // 2,) * 2)
    near = _NEAR_FRAMES * avg_pool1d(padded, _NEAR_FRAMES, stride=1)
    # What a frame gets from every token alike says nothing of where the speech is.
    near = near - near.mean(1, keepdim=True)
    best = torch.zeros_like(near[:, 0])
    for row in near.unbind(1):
        best = best.cummax(-1).values + row
    return best.amax(-1)
