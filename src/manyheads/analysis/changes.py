"""What differs in each head between two models that read the same tokens: its weights, its pattern and its roles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.analysis.census import text_roles
from manyheads.analysis.circuits.maps import Factored, layer_maps
from manyheads.analysis.inspection import Measurements
from manyheads.analysis.reduction import PatternView, watching_patterns
from manyheads.compute.memory import require_memory
from manyheads.data.sampling import spread_evenly
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId
from manyheads.models.batch import Example
from manyheads.models.hooks.sites import recording
from manyheads.models.layers import Layer
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import Streams
from manyheads.models.weights.views import require_weights
from manyheads.progress import track

_TOKENS = 2048
_CONTEXT = 256
WORKLOAD_TOKENS = 10_000  # about as many as each model reads here, with the roles' probes


@dataclass(frozen=True)
class HeadChange:
    """One head of `model` against the head of the same id in the first model. None is what was not measured."""

    model: str
    id: str
    status: Literal["kept", "removed", "added"]
    qk_change: float | None  # the distance between the two QK maps, as a share of the larger one's size
    ov_change: float | None
    pattern_change: float | None  # the share of a query's attention that goes elsewhere, on average
    roles_before: list[str]
    roles_after: list[str]
    role_scores: dict[str, list[float | None]]  # before and after, for each of those roles


class HeadComparer:
    """Holds what is measured once on the first model, to set any number of others against it."""

    def __init__(self, first: HookedModel, examples: Sequence[Example], seed: int) -> None:
        self._first = first
        self._seed = seed
        self._examples = _short_passages(first, examples)
        self.notes: list[str] = []
        if first.medium != Medium.TEXT:
            self.notes.append(f"Roles are compared only on text, and {first.name} reads {first.medium}.")
        elif max(map(len, self._examples)) < max(map(len, examples)):
            self.notes.append(f"Patterns are compared on passages of {_CONTEXT} tokens.")
        self._roles: Measurements | None = None

    def changes(self, other: HookedModel) -> list[HeadChange]:
        """Every head of either model, the largest change of pattern first, and then those that only one has."""
        # A tuned model often has a few added tokens, so only those in the text need to agree.
        used = {token for example in self._examples for token in example.ids}
        ours = {(piece, token) for piece, token in self._first.vocabulary().items() if token in used}
        if not ours <= other.vocabulary().items():
            raise ManyheadsError(
                f"--heads compares two models on the same tokens, and {other.name} has another vocabulary than "
                f"{self._first.name}; leave --heads out"
            )
        in_first, in_other = set(self._first.heads), set(other.heads)
        patterns = self._pattern_changes(other)
        weights = self._weight_changes(other)
        self._roles = before = self._roles or self._roles_of(self._first)
        after = self._roles_of(other)

        found = []
        for head in dict.fromkeys([*self._first.heads, *other.heads]):
            roles = before.roles_of(head), after.roles_of(head)
            scores = {
                role: [_score(each, head, role) for each in (before, after)] for role in roles[0] + roles[1]
            }
            qk, ov = weights.get(head, (None, None))
            status: Literal["kept", "removed", "added"] = (
                "removed" if head not in in_other else "kept" if head in in_first else "added"
            )
            found.append(
                HeadChange(other.name, str(head), status, qk, ov, patterns.get(head), *roles, scores)
            )
        return sorted(found, key=lambda change: (change.status != "kept", -(change.pattern_change or 0)))

    def _roles_of(self, hooked: HookedModel) -> Measurements:
        if hooked.medium != Medium.TEXT:
            return Measurements()
        measured = text_roles(Tokenizing(hooked), self._examples, self._seed)
        self.notes += [f"{hooked.name}: {note}" for note in measured.notes]
        return measured

    def _pattern_changes(self, other: HookedModel) -> dict[HeadId, float]:
        first = self._first
        shared = {
            theirs: (ours, rows, their_rows) for ours, theirs, rows, their_rows in _shared_heads(first, other)
        }
        sums = {layer: torch.zeros(len(rows), dtype=torch.float64) for layer, (_, rows, _) in shared.items()}
        queries = dict.fromkeys(shared, 0)
        held = 4 * len(first.heads) * max(map(len, self._examples)) ** 2
        require_memory(held, first.device, "compare --heads", "lower --context")

        def add(view: PatternView) -> None:
            ours, rows, their_rows = shared[view.layer]
            moved = (view.pattern[:, their_rows] - patterns.pop(ours)[:, rows].to(view.pattern)).abs().sum(
                -1
            ) / 2
            sums[view.layer] += (moved * view.real[:, None]).sum((0, 2)).cpu()
            queries[view.layer] += int(view.real.sum())

        # One passage at a time, since the first model's patterns are held for all layers.
        for example in track(self._examples, "Comparing patterns"):
            with recording([ours for ours, _, _ in shared.values()], "pattern") as patterns:
                first.run(first.batches([example])[0])
            [batch] = other.batches([example])
            with watching_patterns(list(shared), batch, add):
                other.run(batch)
        return {
            ours.heads[row]: total / queries[theirs]
            for theirs, (ours, rows, _) in shared.items()
            for row, total in zip(rows, sums[theirs].tolist(), strict=True)
        }

    def _weight_changes(self, other: HookedModel) -> dict[HeadId, tuple[float, float]]:
        """Maps, and not matrices, since a head's own basis can turn without changing what it does."""
        first = self._first
        try:
            for hooked in (first, other):
                require_weights(hooked, "it")
        except ManyheadsError as reason:
            self.notes.append(f"The change in the weights of {other.name} was not measured: {reason}.")
            return {}
        if first.d_model != other.d_model:
            self.notes.append(
                f"{other.name} has another width than {first.name}, so their weights do not compare."
            )
            return {}
        our_streams, their_streams = Streams(first), Streams(other)
        found: dict[HeadId, tuple[float, float]] = {}
        for ours, theirs, rows, their_rows in _shared_heads(first, other):
            before = layer_maps(first, our_streams, ours).of_heads(rows)
            after = layer_maps(other, their_streams, theirs).of_heads(their_rows)
            both = zip(_distance(before.qk, after.qk), _distance(before.ov, after.ov), strict=True)
            found |= zip([ours.heads[row] for row in rows], both, strict=True)
        return found


def _short_passages(hooked: HookedModel, examples: Sequence[Example]) -> list[Example]:
    """An even sample. A causal model's long documents are cut, since a pattern grows with the square of the length."""
    if hooked.causal and hooked.medium == Medium.TEXT:
        pieces = (
            each.ids[start : start + _CONTEXT] for each in examples for start in range(0, len(each), _CONTEXT)
        )
        examples = [Example(ids) for ids in pieces]
    return [examples[index] for index in spread_evenly(list(map(len, examples)), _TOKENS)]


def _shared_heads(
    first: HookedModel, other: HookedModel
) -> Iterator[tuple[Layer, Layer, list[int], list[int]]]:
    """Each pair of layers of one name that have heads in common, and where those heads are in each."""
    by_name = {layer.name: layer for layer in other.layers}
    for ours in first.layers:
        theirs = by_name.get(ours.name)
        if theirs and (common := [number for number in ours.head_ids if number in theirs.head_ids]):
            yield (
                ours,
                theirs,
                list(map(ours.head_ids.index, common)),
                list(map(theirs.head_ids.index, common)),
            )


def _distance(before: Factored, after: Factored) -> list[float]:
    """`|A - B| / max(|A|, |B|)` in the Frobenius norm. In float64, since it is a difference of nearly equal sums."""

    def inner(one: Factored, two: Factored) -> Float[Tensor, " heads"]:
        left = one.left.cpu().double() @ two.left.cpu().double().mT
        right = one.right.cpu().double() @ two.right.cpu().double().mT
        return (left * right).sum((1, 2))

    sizes = torch.stack([inner(before, before), inner(after, after)])
    squared = (sizes.sum(0) - 2 * inner(before, after)).clamp(min=0)
    return (squared / sizes.amax(0)).nan_to_num(0).sqrt().tolist()


def _score(measured: Measurements, head: HeadId, role: str) -> float | None:
    evidence = measured.evidence_for(head).get(role)
    return evidence.score if evidence else None
