"""Heads that point at a sentence's rarest tokens (Voita et al. 2019)."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from manyheads.analysis.inspection import Findings
from manyheads.analysis.reduction import PatternView, Term, mean_scores
from manyheads.analysis.roles.evidence import (
    RoleContext,
    label_heads,
)
from manyheads.data.sampling import spread_evenly
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Example

_AT_LEAST = 0.5
_SHORTEST = 8
_LONGEST = 64
_TOKENS = 768
_SENTENCE_END = re.compile(r"[.!?\n\u3002\uff01\uff1f][\"'\u201d\u2019)\s]*$")


def rare_token_role(context: RoleContext) -> Findings:
    tokenizing = context.tokenizing
    hooked = tokenizing.hooked
    counts = Counter(
        token for example in context.examples for token in example.ids if token not in tokenizing.special_ids
    )
    # Rarest first. Vocabularies list common tokens early, so of two equally rare tokens the later is the rarer.
    rarity = torch.full((hooked.vocabulary_size,), len(counts))
    rarity[sorted(counts, key=lambda token: (counts[token], -token))] = torch.arange(len(counts))

    def reduce(view: PatternView) -> Iterator[tuple[str, Term]]:
        ids, real = view.batch.keys(view.layer)
        ranks = rarity.to(ids.device)[ids].masked_fill(~real, len(counts))
        second_rarest = ranks.topk(2, largest=False).values[:, 1:]
        yield "rare_token", view.hits_on(((ranks <= second_rarest) & (ranks < len(counts)))[:, None])

    sentences = list(_sentences(tokenizing, context.examples))
    chosen = [sentences[index] for index in spread_evenly([len(sentence) for sentence in sentences], _TOKENS)]
    means = mean_scores(hooked, hooked.batches(sorted(chosen, key=len)), "Rare tokens", reduce)
    return {"rare_token": label_heads(means["rare_token"], _AT_LEAST)}


def _sentences(tokenizing: Tokenizing, examples: Sequence[Example]) -> Iterator[Example]:
    longest = min(_LONGEST, tokenizing.hooked.context - sum(map(len, tokenizing.probe_specials)))
    tokens = {token for example in examples for token in example.ids}
    ends = {token for token in tokens if _SENTENCE_END.search(tokenizing.tokenizer.decode([token]))}
    for example in examples:
        sentence: list[int] = []
        for token in example.ids:
            if token not in tokenizing.special_ids:
                sentence.append(token)
            if (token in ends and len(sentence) >= _SHORTEST) or len(sentence) == longest:
                yield Example(tokenizing.with_probe_specials(sentence))
                sentence = []
        if len(sentence) >= _SHORTEST:
            yield Example(tokenizing.with_probe_specials(sentence))
