"""Cross-attention heads that follow the input as the output is written.

In text: Bahdanau et al. 2015. In speech: Radford et al. 2023.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import avg_pool1d

from manyheads.analysis.inspection import Evidence, Findings
from manyheads.analysis.reduction import PatternView, Term, by_head, mean_scores, watching_patterns
from manyheads.analysis.roles.evidence import MediaContext, RoleContext, label_heads
from manyheads.data.prose import built_in_prose
from manyheads.data.tokenizing import Tokenizing
from manyheads.heads import HeadId
from manyheads.models.batch import Example
from manyheads.models.layers import Layer
from manyheads.progress import track

_NEAR_FRAMES = 15  # 0.3 seconds, about a word
_SPEECH_THRESHOLD = 0.4
_PROBES = 12
_PROBE_TOKENS = 24
_LONGEST_LEAD = 8  # tokens of the source before the part that is repeated
_CUE = 4  # repeated tokens that the decoder needs to find its place in the source
_IN_TEXT = "Here the decoder repeats part of its source, and the right place is the token that is due next."
_IN_SPEECH = "The right place is near the best path that moves forward through the sound."


def alignment_role(context: RoleContext | MediaContext) -> Findings:
    if isinstance(context, MediaContext):
        return {"alignment": _in_speech(context)}
    if not context.tokenizing.hooked.has_decoder:
        return {}
    return {"alignment": _in_text(context.tokenizing, context.seed)}


def _in_text(tokenizing: Tokenizing, seed: int) -> dict[HeadId, Evidence]:
    """Where an output repeats its source, the alignment is known in any language.

    Each output leaves out a different number of the source's first tokens, so counting positions does not pass.
    """
    hooked = tokenizing.hooked
    rng = random.Random(seed)
    before, after = tokenizing.probe_specials
    length = min(_PROBE_TOKENS, hooked.context - len(before) - len(after) - 1)
    paragraphs = [record.text.strip() for record in built_in_prose() if record.text.strip()]
    examples, leads = [], {}
    for paragraph in rng.sample(paragraphs, _PROBES):
        words = tokenizing.token_ids(paragraph)[:length]
        lead = rng.randint(0, min(_LONGEST_LEAD, len(words) // 2))
        decoder_ids = [hooked.decoder_start_id, *before, *words[lead:-1]]
        examples.append(Example([*before, *words, *after], decoder_ids=decoder_ids))
        leads[id(examples[-1])] = lead

    def reduce(view: PatternView) -> Iterator[tuple[str, Term]]:
        if view.layer.stack != "cross":
            return
        queries = view.query_position.T
        shifts = torch.tensor([leads[id(example)] for example in view.batch.examples]).to(queries)
        cued = queries >= len(before) + min(_CUE, length // 4)
        yield "alignment", view.attention_at(torch.where(cued, queries + shifts[:, None], -1))

    mean = mean_scores(hooked, hooked.batches(examples), "Alignment", reduce)["alignment"]
    return {head: replace(found, detail=_IN_TEXT) for head, found in label_heads(mean, 0.0).items()}


def _in_speech(context: MediaContext) -> dict[HeadId, Evidence]:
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
        head: Evidence(score, None, _SPEECH_THRESHOLD, score >= _SPEECH_THRESHOLD, _IN_SPEECH)
        for head, score in scores.items()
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
