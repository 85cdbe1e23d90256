"""What the page of `explain` holds. Every total is exact, and the lists beneath them are cut to keep the file small."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from manyheads.analysis.explaining.explained import Explained
from manyheads.analysis.explaining.predictions import Prediction
from manyheads.analysis.explaining.scores import Look, Score
from manyheads.analysis.explaining.tour import Stop, take_tour
from manyheads.analysis.roles.registry import ROLES
from manyheads.report.web.render import render_page
from manyheads.runtimes.transformers.record_names import public_name

_FORMAT_VERSION = 1
_MOST_PARTS, _PARTS_A_TOKEN = 40_000, 1500
_HEADS_A_SOURCE = 3  # these come first, so that every source has something to show
_MOST_SCORES, _SCORES_A_TOKEN = 3600, 900
_KEYS_OF_A_FOCUS = 100

# A head, the position that it read, its effect, and its attention there.
Carried = tuple[str, int, float, float]


def explain_page(explained: Explained, focus: Score | None, roles: Mapping[str, Sequence[str]]) -> str:
    # Pages get shared, and a folder's path would show whose it is.
    name = public_name(explained.hooked.name)
    predictions = explained.predictions
    carried = [_carried(each, min(_PARTS_A_TOKEN, _MOST_PARTS // len(predictions))) for each in predictions]
    starts = _around(explained, focus) if focus else _starts(predictions, carried)
    stops = take_tour(explained.scores, starts, min(_MOST_SCORES, _SCORES_A_TOKEN * max(len(predictions), 1)))
    numbers = {node: number for number, node in enumerate(explained.scores.nodes)}
    data = {
        "format_version": _FORMAT_VERSION,
        "tokens": [*explained.tokens, *(explained.decoder_tokens or ())],
        "decoder_start": len(explained.tokens) if explained.decoder_tokens else None,
        "masked": not explained.hooked.layers[-1].causal and not explained.decoder_tokens,
        "nodes": list(numbers),
        "roles": {head: own for head, own in roles.items() if own} if roles else None,
        "role_names": {name: [role.title, role.meaning] for name, role in ROLES.items()},
        "words": [_word(explained, *pair, numbers) for pair in zip(predictions, carried, strict=True)],
        "focus": focus and _name(Look(focus.head, focus.query, focus.key)),
        "contrast": focus and focus.contrast and [focus.contrast, focus.query_contrast, focus.key_contrast],
        "scores": {_name(stop.look): _score(stop, numbers) for stop in stops},
        "notes": [note.replace(explained.hooked.name, name) for note in explained.notes],
    }
    return render_page(__package__, "explain.html", name, data)


def _carried(prediction: Prediction, most: int) -> list[Carried]:
    """The largest parts of each source, and then the largest of all."""
    heads = list(prediction.head_effects)
    if not heads:
        return []
    effects = torch.nn.utils.rnn.pad_sequence(list(prediction.head_effects.values()), batch_first=True)
    sizes = effects.abs()
    leading = sizes.topk(min(_HEADS_A_SOURCE, len(heads)), 0).indices
    leads = torch.zeros_like(sizes).scatter(0, leading, sizes.gather(0, leading)).flatten()
    chosen = torch.cat([part.topk(min(most // 2, len(leads))).indices for part in (leads, sizes.flatten())])
    places = [divmod(index, effects.shape[1]) for index in chosen.unique().tolist()]
    return [
        (heads[head], source, effect, prediction.patterns[heads[head]][source].item())
        for head, source in places
        if (effect := effects[head, source].item())
    ]


def _starts(
    predictions: Sequence[Prediction], carried: Sequence[list[Carried]]
) -> Iterator[tuple[float, Look]]:
    for prediction, parts in zip(predictions, carried, strict=True):
        largest = max((abs(effect) for _, _, effect, _ in parts), default=1)
        for head, source, effect, _ in parts:
            yield abs(effect) / largest, Look(head, prediction.position, source)


def _around(explained: Explained, focus: Score) -> Iterator[tuple[float, Look]]:
    """The score that was asked for, and those that compete with it."""
    yield 10, Look(focus.head, focus.query, focus.key)
    attention, head = explained.scores.heads[focus.head]
    pattern = attention.pattern(torch.tensor([focus.query]))[0, head]
    for key in pattern.topk(min(_KEYS_OF_A_FOCUS, len(pattern))).indices.tolist():
        if pattern[key]:
            yield 0.3 + pattern[key].item(), Look(focus.head, focus.query, key)


def _word(
    explained: Explained, prediction: Prediction, carried: list[Carried], numbers: Mapping[str, int]
) -> Any:
    by_node = prediction.by_node
    read = prediction.by_source() or [0.0] * len(explained.tokens)
    return {
        "token": prediction.token,
        "position": prediction.position,
        "logit": prediction.logit,
        "probability": prediction.probability,
        "likeliest": prediction.likeliest,
        "by_node": [round(by_node.get(node, 0), 3) for node in numbers],
        "by_source": [round(effect, 3) for effect in (*read, *prediction.by_source(decoder=True))],
        "parts": [[numbers[head], *rest] for head, *rest in carried],
        "all_parts": sum(int(effects.count_nonzero()) for effects in prediction.head_effects.values()),
    }


def _score(stop: Stop, numbers: Mapping[str, int]) -> Any:
    sides = [
        [
            [
                numbers[each.node],
                each.effect,
                *(() if each.source is None else (each.source, round(each.attention, 3))),
            ]
            for each in writers
        ]
        for writers in stop.writers
    ]
    return [stop.score, [[key, score, round(attention, 4)] for key, score, attention in stop.rivals], *sides]


def _name(look: Look) -> str:
    return "-".join(map(str, look))
