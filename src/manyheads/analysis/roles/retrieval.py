"""Heads that fetch a value from far back in a long text (Wu et al. 2024), and what every head's far past is worth."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from manyheads.analysis.far_past.effects import far_past_worth
from manyheads.analysis.inspection import Evidence, Findings
from manyheads.analysis.reduction import PatternView, Term, batched, by_head, mean_scores
from manyheads.analysis.roles.evidence import RoleContext, UnmeasurableError, judge
from manyheads.data.probes.recall import RecallDocument, recall_documents
from manyheads.heads import HeadId
from manyheads.models.batch import Example
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer, plan_of
from manyheads.plan import FIRST_TOKENS

_TOKENS = 1024
_TOKENS_PER_NEEDLE = 56
_FEWEST_ANSWER_TOKENS = 20
_ABOVE_CHANCE = 0.1  # Wu et al.'s threshold, where chance is nothing
_RECENT_TOKENS = 32  # the far past is what lies before these
# A head's reach is the window that holds this much of its attention, for this share of the queries.
_ATTENTION_KEPT = 0.9
_QUERIES_SERVED = 0.95


def retrieval_role(context: RoleContext, *, with_far_past: bool = True) -> Findings:
    """It also records the statistics `far_past` and `reach` in `context.measured`, from the same texts."""
    hooked = context.tokenizing.hooked
    if not hooked.causal:
        return {}
    documents = _documents(context)
    batches = batched(hooked, documents, lambda document: Example(document.ids))
    windows: dict[Layer, list[Tensor]] = defaultdict(list)

    def reduce(view: PatternView) -> Iterator[tuple[str, Term]]:
        sources = torch.full(view.real.shape, -1)
        for row, document in enumerate(batches[view.batch]):
            for needle in document.needles:
                # A token is predicted one position before its own.
                sources[row, [position - 1 for position in needle.positions]] = torch.tensor(needle.source)
            questions = view.pattern[row, :, document.questions_start :]
            windows[view.layer].append(_windows_needed(questions).cpu())
        yield "retrieval", view.hits_at(sources)

    mean = mean_scores(hooked, list(batches), "Retrieval", reduce)["retrieval"]
    context.measured.statistics["reach"] = by_head(
        {
            layer: torch.cat(needed, 1).float().quantile(_QUERIES_SERVED, 1, interpolation="higher")
            for layer, needed in windows.items()
        }
    )
    if with_far_past:
        _price_far_past(context, documents)
    needles = sum(len(document.needles) for document in documents)
    detail = (
        f"It was asked for {needles} values, each stated once in a text of {len(documents[0].ids):,} tokens."
    )
    evidence: dict[HeadId, Evidence] = {
        head: judge(score, mean.chance[head], mean.chance[head] + _ABOVE_CHANCE, detail)
        for head, score in mean.by_head.items()
    }
    return {"retrieval": evidence}


def _price_far_past(context: RoleContext, documents: list[RecallDocument]) -> None:
    hooked, measured = context.tokenizing.hooked, context.measured
    if hooked.kind != Kind.CAUSAL or not all(layer.family for layer in hooked.layers):
        measured.notes.append(
            "The far past was not priced: that needs a causal language model of a known family."
        )
    elif plan_of(hooked.layers).is_windowed:
        measured.notes.append("The far past was not priced: the model has its windows already.")
    else:
        worth = far_past_worth(hooked, documents, _RECENT_TOKENS, context.seed)
        measured.statistics["far_past"] = dict(zip(hooked.heads, worth.tolist(), strict=True))


def _documents(context: RoleContext) -> list[RecallDocument]:
    """One long text with needles in it, or several where the model's context is short."""
    length = min(context.tokenizing.hooked.context, max(_TOKENS, *map(len, context.examples)))
    documents = recall_documents(
        context.tokenizing,
        context.examples,
        max(1, _TOKENS // length),
        length,
        purpose="fitting",  # so that nobody chooses heads by the needles that score an edit
        seed=context.seed,
        needles=max(1, length // _TOKENS_PER_NEEDLE),
    )
    asked = sum(len(needle.positions) for document in documents for needle in document.needles)
    if asked < _FEWEST_ANSWER_TOKENS:
        raise UnmeasurableError("the model's context is too short to state a value and ask for it again")
    return documents


def _windows_needed(pattern: Float[Tensor, "heads query key"]) -> Int[Tensor, "heads query"]:
    """For a text's last queries: the fewest recent tokens, its own included, that hold most of a query's attention
    together with the first few tokens."""
    queries, keys = pattern.shape[1:]
    positions = torch.arange(keys - queries, keys, device=pattern.device)
    droppable = (pattern[..., FIRST_TOKENS:].cumsum(-1) <= 1 - _ATTENTION_KEPT).sum(-1)
    return (positions + 1 - FIRST_TOKENS - droppable).clamp(min=1)
