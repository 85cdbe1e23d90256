"""Real ablations of a causal language model, at the few places where a gradient misjudges a head most.

A gradient describes small changes, so it misses two things. A head that writes much of an early layer's stream can
cost tens of times its estimate. And a passage's first tokens become the attention sink: without one head that can
fail, on one passage in ten or twenty, and then the whole passage is lost. From the usual length up, all checks
together read fewer tokens than the text has.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain, islice

import torch
from jaxtyping import Float, Int
from torch import Tensor

from manyheads.compute.distributed import all_gather, shard
from manyheads.evaluation.distributions import Outputs, rows_in_cache
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.batch import Batch, Example
from manyheads.models.hooks.sites import add_hook
from manyheads.models.layers import Layer
from manyheads.progress import track

_OPENING = 4  # predictions at the start of a passage, which show whether its sink formed
_OPENING_SHARE = 0.38  # of the text's length, as are the shares below
# The passages that still diverge most are followed this far, and the worst of those to their ends.
_FOLLOW_UPS = ((20, 0.12), (None, 0.19))
_DIVERGING = 0.5  # nats a prediction
_USUAL_TEXT = 2048  # a shorter text may spend as much on those, since one lost passage weighs more in it
_LEADING_HEADS = 4
_SAMPLE = 96  # predictions on which each leading head is ablated
_LIKELIEST = 128

Trial = tuple[HeadId, int]  # a head, and the number of a passage
Divergences = dict[Trial, Tensor]  # in nats, for each of the passage's first predictions


@dataclass(frozen=True)
class Reference:
    """A passage with the intact model's predictions: the likeliest tokens, and all others as one class."""

    ids: Sequence[int]
    tokens: Int[Tensor, "predictions likeliest"]
    probabilities: Float[Tensor, "predictions classes"]

    def __len__(self) -> int:
        return len(self.tokens)

    def start(self, length: int) -> Example:
        return Example(self.ids[:length], targets=self.ids[1 : length + 1])

    def divergences(self, outputs: Outputs) -> Tensor:
        expected = self.probabilities[: len(outputs)]
        found = _probabilities(outputs, self.tokens[: len(outputs)])
        return (expected * (expected / found).log()).sum(-1).clamp(min=0)


def references_of(batch: Batch, outputs: Outputs) -> list[Reference]:
    references = []
    by_passage = outputs.split([len(example) - 1 for example in batch.examples])
    for example, logits in zip(batch.examples, by_passage, strict=True):
        tokens = logits.topk(min(_LIKELIEST, logits.shape[1]), sorted=False).indices.int().cpu()
        references.append(Reference(example.ids, tokens, _probabilities(logits, tokens)))
    return references


class SpotChecks:
    """`replacements` are what the ablated heads' outputs become, as [heads, d_head] a layer."""

    def __init__(
        self, task: Task, passages: Sequence[Reference], replacements: Mapping[Layer, Tensor]
    ) -> None:
        self._task = task
        self._passages = [passage for passage in passages if len(passage)]
        self._replacements = replacements
        self._predictions = sum(map(len, passages))

    def corrected(
        self, estimates: Mapping[HeadId, float], at_openings: Mapping[HeadId, float]
    ) -> dict[HeadId, float]:
        """Each head's divergence as measured where it was checked, and as estimated everywhere else.

        `at_openings` is the part of each estimate that comes from the passages' first tokens.
        """
        # A check of a head that changes nothing would measure only the float noise between two batches.
        writing = [head for head, estimate in estimates.items() if estimate > 0]
        openings = self._openings({head: at_openings[head] for head in writing})
        sample = self._sample({head: estimates[head] for head in writing}, openings)

        # What a head costs a prediction wherever it was not measured.
        rates = dict(estimates)
        for head in _by_head(openings):
            rates[head] = max(estimates[head] - at_openings[head], 0.0)
        for head, found in _by_head(sample).items():
            # So small a sample misses a head that matters at rare tokens, so it lowers no rate. Its worst token is
            # left out, or that would stand for many like it.
            rates[head] = max(rates[head], (sum(found) - max(found)) / len(found))

        scores = dict(rates)
        for head, found in _by_head(self._followed(openings) | sample).items():
            scores[head] = (sum(found) + rates[head] * (self._predictions - len(found))) / self._predictions
        return scores

    def _openings(self, at_openings: Mapping[HeadId, float]) -> Divergences:
        lengths = [min(_OPENING, len(passage)) for passage in self._passages]
        count = round(_OPENING_SHARE * self._predictions / sum(lengths))
        heads = nlargest(count, at_openings, key=at_openings.__getitem__)
        return self._measure(
            {(head, number): length for head in heads for number, length in enumerate(lengths)}
        )

    def _followed(self, openings: Divergences) -> Divergences:
        """The same trials, with the worst of them run further."""
        measured = latest = openings
        for most, share in _FOLLOW_UPS:
            budget = share * max(self._predictions, _USUAL_TEXT)
            lengths = self._affordable(_still_diverging(latest), most, budget)
            latest = self._measure({trial: n for trial, n in lengths.items() if n > len(measured[trial])})
            measured = measured | latest
        return measured

    def _sample(self, estimates: Mapping[HeadId, float], openings: Divergences) -> Divergences:
        """The leading heads on ordinary text, which is that whose openings diverged least."""
        totals = [0.0] * len(self._passages)
        for (_, number), found in openings.items():
            totals[number] += found.sum().item()
        steadiest = sorted(range(len(totals)), key=totals.__getitem__)
        lengths: dict[Trial, int] = {}
        for head in nlargest(_LEADING_HEADS, estimates, key=estimates.__getitem__):
            lengths |= self._affordable([(head, number) for number in steadiest], _SAMPLE, _SAMPLE)
        return self._measure(lengths)

    def _affordable(self, trials: Iterable[Trial], most: int | None, budget: float) -> dict[Trial, int]:
        """The first trials that the budget of tokens pays for, each with its length."""
        lengths = {}
        for head, number in trials:
            length = min(len(self._passages[number]), most or self._predictions, int(budget))
            if not length:
                break
            lengths[head, number] = length
            budget -= length
        return lengths

    def _measure(self, lengths: Mapping[Trial, int]) -> Divergences:
        trials = list(shard(sorted(lengths, key=lengths.__getitem__)).values())
        examples = [self._passages[number].start(lengths[head, number]) for head, number in trials]
        waiting = iter(trials)
        found = {}
        for batch in track(self._task.hooked.batches(examples), "Checking"):
            rows = list(islice(waiting, len(batch.examples)))
            outputs = self._outputs_without(batch, [head for head, _ in rows])
            for (head, number), logits in zip(
                rows, outputs.split(list(map(len, batch.examples))), strict=True
            ):
                found[head, number] = self._passages[number].divergences(logits)
        everyones = dict(chain.from_iterable(part.items() for part in all_gather(found)))
        return {trial: everyones[trial] for trial in lengths}

    def _outputs_without(self, batch: Batch, heads: Sequence[HeadId]) -> Outputs:
        """Each row of the batch lacks its own head."""

        def replace(layer: Layer, z: Tensor) -> Tensor:
            own = layer.heads
            chosen = torch.tensor([[each == head for each in own] for head in heads], device=z.device)
            return torch.where(chosen[:, None, :, None], self._replacements[layer].to(z), z)

        layers = [layer for layer in self._replacements if not set(heads).isdisjoint(layer.heads)]
        with add_hook(layers, "z", replace):
            return self._task.outputs(batch)


def _probabilities(logits: Outputs, tokens: Tensor) -> Tensor:
    """Of the given tokens, and in a last column of all others together."""
    totals = torch.cat([piece.logsumexp(-1, keepdim=True) for piece in logits.split(rows_in_cache(logits))])
    named = (logits.gather(1, tokens.to(logits.device).long()) - totals).exp().cpu()
    rest = (1 - named.sum(-1, keepdim=True)).clamp(min=1e-6)  # the difference is no more exact than this
    return torch.cat([named.clamp(min=1e-30), rest], -1)


def _still_diverging(measured: Divergences) -> list[Trial]:
    """By the later half of what was measured, the worst first."""
    latest = {trial: found[len(found) // 2 :].mean().item() for trial, found in measured.items()}
    return sorted((trial for trial in latest if latest[trial] > _DIVERGING), key=lambda trial: -latest[trial])


def _by_head(measured: Divergences) -> dict[HeadId, list[float]]:
    joined: dict[HeadId, list[float]] = defaultdict(list)
    for (head, _), found in measured.items():
        joined[head] += found.tolist()
    return joined
