"""The probe scores of `inspect`, for a model that is in the middle of training."""

from typing import Any

import torch

from manyheads.analysis.roles.repeats import repeat_probes, repeat_roles
from manyheads.data.tokenizing import Tokenizing
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model

WATCHED_ROLES = ("previous_token", "duplicate_token", "induction")


class RoleWatcher:
    """Scores one model on the same probes again and again, and leaves it and the random state as they were."""

    def __init__(self, model: Any, tokenizer: Any, seed: int) -> None:
        self._model = model
        with open_model(model, tokenizer, LoadOptions(), full_precision=False) as hooked:
            self._tokenizer = hooked.tokenizer
            self._probes = repeat_probes(Tokenizing(hooked), seed)

    def scores(self) -> dict[str, dict[str, float]]:
        """By role, then by head id."""
        with (
            torch.random.fork_rng(devices=[]),
            open_model(self._model, self._tokenizer, LoadOptions(), full_precision=False) as hooked,
        ):
            findings = repeat_roles(hooked, self._probes)
        return {
            role: {str(head): found.score for head, found in findings[role].items()} for role in WATCHED_ROLES
        }


def best_scores(scores: dict[str, dict[str, float]]) -> dict[str, float]:
    """For each role, the score of the head that plays it best."""
    return {role: max(by_head.values()) for role, by_head in scores.items() if by_head}
