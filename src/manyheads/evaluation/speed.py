"""How fast a model reads a prompt and writes on from it."""

from statistics import median
from time import perf_counter
from typing import Any

import torch

from manyheads.models.batch import Example
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel

_REPEATS = 5
_DECODED_TOKENS = 16


def prefill_speed(hooked: HookedModel, length: int) -> float:
    """Tokens a second over one sequence. A language model gives logits for the last token only."""
    [batch] = hooked.batches([_prompt(hooked, length)])
    last = None
    if hooked.kind in (Kind.CAUSAL, Kind.SEQ2SEQ):
        last = torch.arange(length, device=hooked.device)[None] == length - 1
    seconds = []
    for _ in range(_REPEATS + 1):
        start = _now(hooked)
        hooked.outputs(batch, last)
        seconds.append(_now(hooked) - start)
    return length / median(seconds[1:])


def decode_speed(hooked: HookedModel, length: int) -> float | None:
    """Tokens a second, one at a time, with a cache of about `length` tokens."""
    if hooked.kind not in (Kind.CAUSAL, Kind.SEQ2SEQ):
        return None
    model = hooked.model
    prompt = _prompt(hooked, max(1, min(length, hooked.context - _DECODED_TOKENS - 1)))
    ids = torch.tensor([prompt.ids], device=hooked.device)
    fed = "decoder_input_ids" if hooked.has_decoder else "input_ids"
    carried: dict[str, Any] = (
        {"encoder_outputs": model.get_encoder()(input_ids=ids)} if hooked.has_decoder else {}
    )
    cache_name = hooked.cache_argument
    carried[cache_name] = model(**{fed: ids}, use_cache=True, **carried)[cache_name]
    seconds = []
    for _ in range(min(_DECODED_TOKENS + 1, hooked.context - ids.shape[1])):
        start = _now(hooked)
        model(**{fed: ids[:, :1]}, use_cache=True, **carried)
        seconds.append(_now(hooked) - start)
    return 1 / median(seconds)


def _prompt(hooked: HookedModel, length: int) -> Example:
    ids = [5 + index % 7 for index in range(length)]
    return Example([*ids, *hooked.end_ids[:1]][-length:])


def _now(hooked: HookedModel) -> float:
    if hooked.device.type != "cpu":
        torch.accelerator.synchronize(hooked.device)
    return perf_counter()
