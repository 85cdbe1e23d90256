"""How good a model is on held-out text, by itself and against a reference."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from manyheads.data.probes.repeats import longest_run, random_runs
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.distributions import Categorical, Outputs
from manyheads.evaluation.ratings import rated_spearman
from manyheads.evaluation.reading import LongPass, next_logits
from manyheads.evaluation.task import Task
from manyheads.evaluation.word_errors import word_error_rate
from manyheads.models.batch import UNSCORED, Example, Rating
from manyheads.models.hooks.replay import Replay
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.models.media import Medium
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.progress import track

_COPIED_RUNS = 8
_COPIED_LENGTH = 50
_COPYING_SEED = 2_718_281_828  # not a seed that anyone calibrates with, so these runs are never fitted on
_LARGEST_EXPONENT = 700

Pass = Replay | LongPass


@dataclass(frozen=True)
class Quality:
    """What does not apply to a model, or could not be measured, is None."""

    perplexity: float | None = None
    copying: float | None = None
    accuracy: float | None = None
    agreement: float | None = None
    divergence: float | None = None
    similarity: float | None = None  # the mean cosine of its embeddings to the reference's
    spearman: float | None = None  # against the data's own scores for pairs of texts
    word_error_rate: float | None = None


def held_out_tokens(hooked: HookedModel) -> int:
    """Enough text to score on. With one prediction an example, a point of accuracy takes hundreds of examples."""
    if not Task(hooked).per_token:
        return 16384
    return 4096 if hooked.kind == Kind.MASKED else 2048


def record_passes(task: Task, examples: Sequence[Example]) -> list[Pass]:
    """Keep the last block's output for each example. It gives the same logits after an edit, in far less room."""
    hooked = task.hooked
    longest = BATCH_TOKENS if hooked.kind == Kind.CAUSAL else math.inf
    batches = hooked.batches(sorted((example for example in examples if len(example) <= longest), key=len))
    documents = [example for example in examples if len(example) > longest]
    return [
        *(Replay(hooked, batch).completed() for batch in track(batches, "Reference")),
        *(LongPass.of(hooked, document.ids) for document in track(documents, "Reference")),
    ]


def recorded_outputs(replay: Replay) -> Outputs:
    with replay.resumed():
        return Task(replay.hooked).outputs(replay.batch)


def _side_by_side(task: Task | None, recorded: Pass) -> Iterator[tuple[Outputs, Outputs, Tensor | None]]:
    """The reference's outputs, the task's and the labels, a few hundred rows at a time."""
    if isinstance(recorded, Replay):
        expected, batch = recorded_outputs(recorded), recorded.batch
        yield expected, task.outputs(batch) if task else expected, Task(recorded.hooked).labels(batch)
        return
    found = next_logits(task.hooked, recorded.ids[:-1]) if task else None
    following = iter(recorded.ids[1:])
    for expected in recorded.logits():
        labels = torch.tensor(list(islice(following, len(expected))), device=expected.device)
        yield expected, next(found) if found else expected, labels


def measure_quality(task: Task | None, reference: Sequence[Pass], *, copying: bool = True) -> Quality:
    """The quality of `task`'s model on the reference's examples; with no task, of the reference itself."""
    scored = task or Task(reference[0].hooked)
    totals: Counter[str] = Counter()
    rated: list[tuple[Rating, Tensor]] = []
    examples: list[Example] = []
    for recorded in track(reference, "Scoring"):
        for expected, outputs, labels in _side_by_side(task, recorded):
            sums = {
                "rows": len(outputs),
                "agreeing": (outputs.argmax(-1) == expected.argmax(-1)).sum().item(),
            }
            if task is not None:
                sums["divergence"] = task.distribution.divergence(expected, outputs).sum().item()
            if labels is not None:
                sums["labelled"] = (labels != UNSCORED).sum().item()
                sums["right"] = (outputs.argmax(-1) == labels).sum().item()
                sums["loss"] = cross_entropy(outputs, labels, ignore_index=UNSCORED, reduction="sum").item()
            totals.update(sums)
        if isinstance(recorded, Replay):
            examples += recorded.batch.examples
            rated += [
                (each.rating, outputs[row]) for row, each in enumerate(recorded.batch.examples) if each.rating
            ]

    kind = scored.hooked.kind
    figures = {"divergence": max(0.0, totals["divergence"] / totals["rows"])}
    if kind in LANGUAGE_MODELS:
        figures["perplexity"] = math.exp(min(totals["loss"] / totals["labelled"], _LARGEST_EXPONENT))
    if kind == Kind.CAUSAL and copying:
        figures["copying"] = copying_accuracy(scored)
    if kind == Kind.CLASSIFIER and totals["labelled"]:
        figures["accuracy"] = totals["right"] / totals["labelled"]
    if isinstance(scored.distribution, Categorical):
        figures["agreement"] = totals["agreeing"] / totals["rows"]
    if kind == Kind.EMBEDDING:
        figures["similarity"] = 1 - figures["divergence"]
    quality = Quality(**figures, spearman=rated_spearman(rated))
    if scored.hooked.medium != Medium.SOUND or not copying:
        return quality
    return replace(quality, word_error_rate=word_error_rate(scored.hooked, examples))


def copying_accuracy(task: Task) -> float:
    """How often a causal model predicts the next token of a random run that it has just seen once."""
    tokenizing = Tokenizing(task.hooked)
    length = min(_COPIED_LENGTH, longest_run(tokenizing, task.hooked.context))
    examples = []
    runs = random_runs(tokenizing, _COPIED_RUNS, length, torch.Generator().manual_seed(_COPYING_SEED))
    for run in runs:
        ids = [*tokenizing.default_specials[0], *run, *run]
        examples.append(Example(ids, targets=[*[UNSCORED] * (len(ids) - length), *run[1:], UNSCORED]))
    guesses = torch.cat([task.outputs(batch).argmax(-1) for batch in task.hooked.batches(examples)])
    return (guesses.cpu() == torch.tensor(runs)[:, 1:].flatten()).float().mean().item()
