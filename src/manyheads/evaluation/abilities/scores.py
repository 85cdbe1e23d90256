"""Score a model's abilities, and say in plain words what changed between two models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from manyheads.evaluation.abilities.ability import Ability
from manyheads.evaluation.abilities.items import Items
from manyheads.evaluation.abilities.long_tasks import LONG_TASKS
from manyheads.evaluation.abilities.predictions import Predictions
from manyheads.evaluation.abilities.registry import ABILITIES
from manyheads.evaluation.abilities.samples import greedy_samples
from manyheads.models.model import HookedModel


@dataclass(frozen=True)
class Scores:
    items: dict[str, list[float]]  # by the ability's key; one that had no items is left out
    samples: list[dict[str, str]]
    contexts: dict[str, int]  # the tokens in each kind of text


def score_abilities(hooked: HookedModel, items: Items | None, first: Scores | None = None) -> Scores | None:
    """A long task that the `first` model gave up on is left out for the others."""
    if items is None:
        return None
    if first is not None:
        items = replace(
            items, tasks={key: samples for key, samples in items.tasks.items() if key in first.items}
        )
    predictions = Predictions(hooked, items, gives_up=first is None)
    found = {ability.key: ability.measure(predictions, ability.context) for ability in ABILITIES}
    samples = greedy_samples(hooked, items.sample_tokens) if items.sample_tokens else []
    return Scores({key: scores for key, scores in found.items() if scores}, samples, items.contexts)


def ability_figures(scores: Scores | None, before: Scores | None) -> dict[str, Any]:
    """The fields that a profile gains. `before` is another model's result on the same items."""
    if scores is None:
        return {}
    measured = [(ability, scores.items[ability.key]) for ability in ABILITIES if ability.key in scores.items]
    figures: dict[str, Any] = {ability.key: ability.figure(items) for ability, items in measured}
    figures["errors"] = {ability.key: ability.error(items) for ability, items in measured}
    if before is not None:
        pairs = _pairs(before, scores)
        figures["change_errors"] = {
            ability.key: ability.change_error(old, new) for ability, old, new in pairs
        }
    return figures | {"samples": scores.samples, "contexts": scores.contexts}


def ability_warnings(before: Scores | None, after: Scores | None) -> list[str]:
    """One warning for each ability that fell by more than its sampling error."""
    if before is None or after is None:
        return []
    warnings = []
    for ability, old, new in _pairs(before, after):
        if ability.fell(old, new):
            error = ability.show(ability.change_error(old, new) or 0)
            warnings.append(
                f"{ability.label(after.contexts)} went from {ability.show(ability.figure(old))} to "
                f"{ability.show(ability.figure(new))}, a change beyond its sampling error of {error}: {ability.loss}."
            )
    return warnings


def ability_notes(before: Scores | None) -> list[str]:
    """A note on the abilities that the model hardly had to begin with."""
    if before is None:
        return []
    weak = [
        ability.label(before.contexts).lower()
        for ability, items, _ in _pairs(before, before)
        if ability.too_weak(items)
    ]
    undone = [task.title.lower() for task in LONG_TASKS if task.key not in before.items]
    notes = []
    if weak:
        notes.append(
            f"The model was too weak to begin with for these figures to mean anything: {'; '.join(weak)}."
        )
    if undone and "tasks" in before.contexts:
        notes.append(
            f"These long tasks are left out, since the model could not do them: {', '.join(undone)}."
        )
    return notes


def collapsed(before: Scores | None, after: Scores | None) -> list[str]:
    """The keys of the abilities that have collapsed, and not by chance."""
    if before is None or after is None:
        return []
    return [ability.key for ability, old, new in _pairs(before, after) if ability.collapsed(old, new)]


def _pairs(before: Scores, after: Scores) -> Iterator[tuple[Ability, list[float], list[float]]]:
    for ability in ABILITIES:
        if ability.key in before.items and ability.key in after.items:
            yield ability, before.items[ability.key], after.items[ability.key]
