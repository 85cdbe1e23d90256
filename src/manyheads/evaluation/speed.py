"""How fast a model reads a prompt and writes on from it."""

from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch

from manyheads.models.batch import Example
from manyheads.models.generation import read
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel

_PREFILLS = 5
_DECODED_TOKENS = 17


def prefill_speed(hooked: HookedModel, length: int) -> float:
    """Tokens a second over one sequence. A language model gives logits for the last token only."""
    is_text = hooked.medium == Medium.TEXT
    batch = hooked.batches([Example(_prompt(hooked, length))])[0] if is_text else hooked.noise_batch()
    last = None
    if is_text and hooked.kind in (Kind.CAUSAL, Kind.SEQ2SEQ):
        last = torch.arange(length, device=hooked.device)[None] == length - 1
    hooked.outputs(batch, last)  # The first pass also allocates memory.
    return batch.ids.shape[1] / _median_seconds(lambda: hooked.outputs(batch, last), _PREFILLS, hooked.device)


def decode_speed(hooked: HookedModel, length: int) -> float | None:
    """Tokens a second, one at a time, with a cache of about `length` tokens."""
    if hooked.kind not in (Kind.CAUSAL, Kind.SEQ2SEQ) or hooked.medium != Medium.TEXT:
        return None
    length = max(1, min(length, hooked.context - _DECODED_TOKENS))
    ids = torch.tensor([_prompt(hooked, length)], device=hooked.device)
    reading = read(hooked, ids)
    steps = min(_DECODED_TOKENS, hooked.context - length)
    return 1 / _median_seconds(lambda: reading.feed(ids[:, :1]), steps, hooked.device)


def _prompt(hooked: HookedModel, length: int) -> list[int]:
    """Arbitrary tokens. The end token comes last, because BART's classifier reads its answer there."""
    ids = [5 + index % 7 for index in range(length)]
    return [*ids, *hooked.end_ids[:1]][-length:]


def _median_seconds(step: Callable[[], object], repeats: int, device: torch.device) -> float:
    seconds = []
    for _ in range(repeats):
        start = perf_counter()
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds.append(perf_counter() - start)
    return median(seconds)
