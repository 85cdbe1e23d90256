"""Heads that take a pronoun to its antecedent (Clark et al. 2019)."""

from collections import defaultdict
from random import Random

import torch
from torch import Tensor

from manyheads.analysis.inspection import CoreferenceScore, Evidence, Findings
from manyheads.analysis.reduction import PatternView, batched, observe
from manyheads.analysis.roles.evidence import (
    RoleContext,
    UnmeasurableError,
    judge,
)
from manyheads.analysis.roles.words import between_words, words_of
from manyheads.data.probes.grammar import pronoun_pairs
from manyheads.data.probes.templates import fits
from manyheads.files.tables.coref import CorefExample
from manyheads.heads import HeadId
from manyheads.models.layers import Layer

_PROBE_PAIRS = 24
_AT_LEAST = 0.75
_ABOVE_BASELINE = 0.1
_FEWEST_PRONOUNS = 30
# The right candidate's mean lead in weight. Without it a head that ignores both could win by a tiny difference.
_LEAD = 0.05


def coreference_role(context: RoleContext) -> Findings:
    """It also records the best head in `context.measured`."""
    tokenizing = context.tokenizing
    hooked = tokenizing.hooked
    probes = pronoun_pairs(_PROBE_PAIRS, Random(context.seed))
    examples = context.coref or [probe for probe in probes if fits(tokenizing, tokenizing.encode(probe.text))]
    placed = {}
    for example in examples:
        words = words_of(tokenizing, example.text, (example.pronoun, example.right, example.wrong))
        if words and words.apart[0, 1:].all():
            placed[words] = example
    usable = [words for words, example in placed.items() if not hooked.causal or _looks_back(example)]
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
        lead = torch.stack(rows).double()
        count = len(rows)
        baseline = sum(nearer[layer]) / count
        # Always choosing the farther candidate is a positional rule too.
        threshold = max(_AT_LEAST, max(baseline, 1 - baseline) + _ABOVE_BASELINE)
        accuracies = ((lead.sign() + 1) / 2).mean(0).tolist()
        for head, accuracy, mean_lead in zip(layer.heads, accuracies, lead.mean(0).tolist(), strict=True):
            objection = ""
            if count < _FEWEST_PRONOUNS:
                objection = f"A label needs {_FEWEST_PRONOUNS} pronouns, and this is over {count}."
            elif mean_lead < _LEAD:
                objection = (
                    f"The right candidate leads by only {mean_lead:.3f} in weight, and a label needs {_LEAD}."
                )
            detail = (
                f"Over {count:,} pronouns the right candidate leads by {mean_lead:.2f} in weight; a label needs "
                f"{_LEAD} and {_FEWEST_PRONOUNS} pronouns. The nearer one is right {baseline:.0%} of the time."
            )
            evidence[head] = judge(accuracy, baseline, threshold, detail, objection)
            scores.append(((accuracy, mean_lead), CoreferenceScore(head, accuracy, baseline, count)))
    _, context.measured.coreference = max(scores, key=lambda entry: entry[0])
    if len(usable) < len(examples):
        context.measured.notes.append(
            f"{len(examples) - len(usable):,} of {len(examples):,} pronouns were left out: the text is past the "
            "model's context, or the pronoun cannot see both candidates."
        )
    return {"coreference": evidence}


def _looks_back(example: CorefExample) -> bool:
    return max(example.right[1], example.wrong[1]) <= example.pronoun[0]


def _nearer_is_right(example: CorefExample) -> float:
    start, end = example.pronoun
    right, wrong = (max(first - end, start - last) for first, last in (example.right, example.wrong))
    return 0.5 if right == wrong else float(right < wrong)
