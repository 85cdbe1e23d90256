"""How fast a model reads a prompt and writes on from it."""

from statistics import median
from time import perf_counter
from typing import Any

import torch

from manyheads.models.batch import Example
from manyheads.models.kinds import Kind
from manyheads.models.subject import Subject

_REPEATS = 5
_DECODED_TOKENS = 16


def prefill_speed(subject: Subject, length: int) -> float:
    """Tokens a second over one sequence. A language model gives logits for the last token only."""
    [batch] = subject.batches([_prompt(subject, length)])
    last = None
    if subject.kind in (Kind.CAUSAL, Kind.SEQ2SEQ):
        last = torch.arange(length, device=subject.device)[None] == length - 1
    seconds = []
    for _ in range(_REPEATS + 1):
        start = _now(subject)
        subject.outputs(batch, last)
        seconds.append(_now(subject) - start)
    return length / median(seconds[1:])


def decode_speed(subject: Subject, length: int) -> float | None:
    """Tokens a second, one at a time, with a cache of about `length` tokens."""
    if subject.kind not in (Kind.CAUSAL, Kind.SEQ2SEQ):
        return None
    model = subject.model
    prompt = _prompt(subject, max(1, min(length, subject.context - _DECODED_TOKENS - 1)))
    ids = torch.tensor([prompt.ids], device=subject.device)
    fed = "decoder_input_ids" if subject.has_decoder else "input_ids"
    carried: dict[str, Any] = (
        {"encoder_outputs": model.get_encoder()(input_ids=ids)} if subject.has_decoder else {}
    )
    cache_name = subject.cache_argument
    carried[cache_name] = model(**{fed: ids}, use_cache=True, **carried)[cache_name]
    seconds = []
    for _ in range(min(_DECODED_TOKENS + 1, subject.context - ids.shape[1])):
        start = _now(subject)
        model(**{fed: ids[:, :1]}, use_cache=True, **carried)
        seconds.append(_now(subject) - start)
    return 1 / median(seconds)


def _prompt(subject: Subject, length: int) -> Example:
    ids = [5 + place % 7 for place in range(length)]
    return Example([*ids, *subject.end_ids[:1]][-length:])


def _now(subject: Subject) -> float:
    if subject.device.type != "cpu":
        torch.accelerator.synchronize(subject.device)
    return perf_counter()
