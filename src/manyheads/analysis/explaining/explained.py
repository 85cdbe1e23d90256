"""One pass over a text, and the questions that can then be asked of it."""

import math
import operator
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from manyheads.analysis.explaining.predictions import Prediction, explain_predictions, recording_task_head
from manyheads.analysis.explaining.recording import bytes_to_record, recording_steps
from manyheads.analysis.explaining.scores import Look, Score, Scores
from manyheads.analysis.explaining.text import Text
from manyheads.compute.memory import require_memory
from manyheads.compute.onednn import fast_float32
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.heads import parse_head, require_known
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.models.model import HookedModel
from manyheads.models.weights.embeddings import has_unembedding

_MOST_CONTRASTED = 64  # keys, taken evenly from a longer text


@dataclass(frozen=True)
class Explained:
    hooked: HookedModel
    tokens: list[str]
    decoder_tokens: list[str] | None
    predictions: list[Prediction]
    scores: Scores
    notes: list[str]

    def look(self, head: str, query: int | None, key: int | None) -> Look:
        """By default from the last token, to the one that it attends to most, the first token aside."""
        require_known([parse_head(head)], self.hooked.heads)
        head = str(parse_head(head))
        attention, index = self.scores.heads[head]
        query = _position("query", -1 if query is None else query, attention.query.shape[1])
        visible = attention.sees(index, query)
        if key is None:
            weights = attention.pattern(torch.tensor([query]))[0, index].masked_fill(~visible, -1)
            return Look(head, query, int(weights[1:].argmax()) + 1 if visible[1:].any() else 0)
        key = _position("key", key, len(visible))
        if not visible[key]:
            reason = "lies after it" if attention.layer.causal and key > query else "lies outside its window"
            raise ManyheadsError(
                f"{head} cannot look from position {query} to position {key}, which {reason}; choose another --key"
            )
        return Look(head, query, key)

    def score(self, look: Look) -> Score:
        attention, index = self.scores.heads[look.head]
        # The first token is left out, as its stream is unlike any other's.
        visible = attention.sees(index, look.query).nonzero()[:, 0].tolist()
        others = [key for key in visible if key not in (0, look.key)]
        spread = others[:: math.ceil(len(others) / _MOST_CONTRASTED) or 1]
        return self.scores.split([look, *(look._replace(key=key) for key in spread)]).first_against_others()


def explain_text(tokenizing: Tokenizing, text: Text, *, predictions: bool) -> Explained:
    """Without `predictions`, the pass ends after the last attention, so a model needs no vocabulary to predict."""
    hooked, example = tokenizing.hooked, text.example
    needed = bytes_to_record(hooked, len(example) + len(example.decoder_ids or ()))
    if predictions:
        _require_positions(tokenizing, text)
        needed += 8 * len(text.positions) * len(hooked.heads) * len(example)
    require_memory(needed, hooked.device, "explaining this text", "shorten the text, or lower --generate")
    [batch] = hooked.batches([example])
    found = []
    with ExitStack() as hooks:
        hooks.enter_context(fast_float32(hooked.model))
        recorded = hooks.enter_context(recording_steps(hooked))
        if predictions:
            task_head = hooks.enter_context(recording_task_head(hooked, recorded, text.positions))
            wanted = torch.zeros_like(
                batch.ids if batch.decoder_ids is None else batch.decoder_ids, dtype=torch.bool
            )
            wanted[0, text.positions] = True
            logits = hooked.outputs(batch, wanted)
        else:
            hooked.run(batch)

    written = example.decoder_ids or example.ids
    if predictions:
        answer = text.answer or logits.argmax(-1).tolist()
        # A token's leading space depends on the token before it.
        pieces = [
            tokenizing.pieces([*written[: position + (hooked.kind != Kind.MASKED)][-4:], token])[-1]
            for position, token in zip(text.positions, answer, strict=True)
        ]
        tokens = list(zip(answer, pieces, strict=True))
        found = explain_predictions(hooked, recorded, task_head, logits, text.positions, tokens)
    decoder_tokens = tokenizing.pieces(example.decoder_ids) if example.decoder_ids else None
    notes = [*hooked.notes, *text.notes]
    if hooked.model.dtype.itemsize < 4:
        notes.append(
            f"The model computed in {hooked.model.dtype}, so the parts add up only to that precision."
        )
    scores = Scores(hooked, recorded)
    return Explained(hooked, tokenizing.pieces(example.ids), decoder_tokens, found, scores, notes)


def require_predictions(hooked: HookedModel) -> None:
    advice = "ask why a head looked where it did, with --head"
    if hooked.kind not in LANGUAGE_MODELS:
        raise ManyheadsError(f"{hooked.name} is a {hooked.kind}, and predicts no token; {advice}")
    if hooked.untrained:
        raise ManyheadsError(f"explain needs the model's predictions, but {hooked.untrained}; {advice}")
    if not has_unembedding(hooked):
        raise ManyheadsError(f"the unembedding of {hooked.name} is not a plain matrix; {advice}")


def _require_positions(tokenizing: Tokenizing, text: Text) -> None:
    mask = tokenizing.tokenizer.mask_token
    if not text.positions:
        raise ManyheadsError(f"{tokenizing.hooked.name} predicts only what is masked; put {mask} in the text")
    if text.answer and len(text.answer) != len(text.positions):
        raise ManyheadsError(
            f"--token has {len(text.answer)} tokens, and the text has {mask} {len(text.positions)} times; a mask "
            "stands for one token"
        )


def _position(name: str, position: int, length: int) -> int:
    try:
        position = operator.index(position)
    except TypeError:
        raise ManyheadsError(f"--{name} is a position, counted in tokens from 0, not {position!r}") from None
    if not -length <= position < length:
        raise ManyheadsError(
            f"--{name} {position} lies outside the text's {length} tokens; positions run from 0 to {length - 1}, "
            "or back from -1"
        )
    return position % length
