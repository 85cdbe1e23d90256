"""Heads that take a pronoun to its antecedent (Clark et al. 2019)."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from manyheads.analysis.reduction import PatternView, batched, observe
from manyheads.analysis.roles.evidence import Evidence, Findings, UnmeasurableError
from manyheads.analysis.roles.linguistic import CoreferenceScore
from manyheads.analysis.roles.words import between_words, words_of
from manyheads.data.tokenizing import Tokenizing
from manyheads.files.coref import CorefExample
from manyheads.heads import HeadId
from manyheads.models.layers import Layer

_AT_LEAST, _ABOVE_BASELINE = 0.75, 0.1
_FEWEST_PRONOUNS = 30
# The right candidate's mean lead in weight. Without it a head that ignores both could win on its crumbs.
_LEAD = 0.05


def coreference_role(
    tokenizing: Tokenizing, examples: Sequence[CorefExample]
) -> tuple[Findings, CoreferenceScore, int]:
    """The role, the best head, and the number of rows that the model could not take."""
    hooked = tokenizing.hooked
    placed = {
        words: each
        for each in examples
        if (words := words_of(tokenizing, each.text, (each.pronoun, each.right, each.wrong)))
        and words.apart[0, 1:].all()
    }
    usable = [words for words, each in placed.items() if not hooked.causal or _looks_back(each)]
    batches = batched(hooked, usable, lambda words: words.example)
    leads: dict[Layer, list[Tensor]] = defaultdict(list)
    nearer: dict[Layer, list[float]] = defaultdict(list)

    def look(view: PatternView) -> None:
        for row, words in enumerate(batches[view.batch] if view.layer.stack != "cross" else ()):
            if not view.layer.causal or _looks_back(placed[words]):
                weights = between_words(view, row, words, view.pattern)[:, 0]
                leads[view.layer].append(weights[:, 1] - weights[:, 2])
                nearer[view.layer].append(_nearer_is_right(placed[words]))

    observe(hooked, list(batches), "Coreference", look)
    if not leads:
        raise UnmeasurableError(
            "no text fits the model's context with its candidates in the pronoun's view and placed by the tokenizer"
        )
    evidence: dict[HeadId, Evidence] = {}
    scores = []
    for layer, rows in leads.items():
        lead, count = torch.stack(rows).double(), len(rows)
        baseline = sum(nearer[layer]) / count
        # Always choosing the farther candidate is a positional rule too.
        threshold = max(_AT_LEAST, max(baseline, 1 - baseline) + _ABOVE_BASELINE)
        accuracies = ((lead.sign() + 1) / 2).mean(0).tolist()
        for head, accuracy, mean_lead in zip(layer.heads, accuracies, lead.mean(0).tolist(), strict=True):
            earned = accuracy >= threshold and mean_lead >= _LEAD and count >= _FEWEST_PRONOUNS
            detail = (
                f"Over {count:,} pronouns the right candidate leads by {mean_lead:.2f} in weight; a label needs "
                f"{_LEAD} and {_FEWEST_PRONOUNS} pronouns. The nearer one is right {baseline:.0%} of the time."
            )
            evidence[head] = Evidence(accuracy, baseline, threshold, earned, detail)
            scores.append(((accuracy, mean_lead), CoreferenceScore(head, accuracy, baseline, count)))
    return {"coreference": evidence}, max(scores, key=lambda entry: entry[0])[1], len(examples) - len(usable)


def _looks_back(example: CorefExample) -> bool:
    return max(example.right[1], example.wrong[1]) <= example.pronoun[0]


def _nearer_is_right(example: CorefExample) -> float:
    start, end = example.pronoun
    right, wrong = (max(first - end, start - last) for first, last in (example.right, example.wrong))
    return 0.5 if right == wrong else float(right < wrong)
