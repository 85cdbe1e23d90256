"""How fast a model reads a prompt and writes on from it."""

from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch

from manyheads.evaluation.reading import read_long
from manyheads.models.batch import Example
from manyheads.models.generation import Reading, read
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel

_PREFILLS = 5
_PREFILLED_TOKENS = 8192  # a longer prompt is timed once
_DECODED_TOKENS = 17


def speeds(hooked: HookedModel, length: int) -> tuple[float, float | None]:
    """Tokens a second for one sequence: read as a prompt of `length`, and then written one at a time."""
    if hooked.medium != Medium.TEXT or hooked.kind not in (Kind.CAUSAL, Kind.SEQ2SEQ):
        is_text = hooked.medium == Medium.TEXT
        batch = hooked.batches([Example(_prompt(hooked, length))])[0] if is_text else hooked.noise_batch()
        return batch.ids.shape[1] / _median_seconds(
            lambda: hooked.outputs(batch), _PREFILLS, hooked.device
        ), None

    ids = _prompt(hooked, max(1, min(length, hooked.context - _DECODED_TOKENS)))
    last: list[Reading] = []

    def prefill() -> None:
        last.clear()
        last.append(read(hooked, torch.tensor([ids])) if hooked.has_decoder else read_long(hooked, ids))

    repeats = max(1, min(_PREFILLS, _PREFILLED_TOKENS // len(ids)))
    seconds = _median_seconds(prefill, repeats, hooked.device)
    steps = min(_DECODED_TOKENS, hooked.context - len(ids))
    return len(ids) / seconds, 1 / _median_seconds(
        lambda: last[0].feed(torch.tensor([ids[:1]])), steps, hooked.device
    )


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
