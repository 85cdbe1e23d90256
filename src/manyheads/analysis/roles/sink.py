"""Heads that park their attention on the first token or on separators (Gu et al. 2024)."""

import torch

from manyheads.analysis.reduction import PatternView, Target, Term
from manyheads.data.tokenizing import Tokenizing


def separator_ids(tokenizing: Tokenizing) -> torch.Tensor:
    tokenizer = tokenizing.tokenizer
    named = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.cls_token_id, tokenizer.sep_token_id
    ids = [token for token in named if token is not None]
    return torch.tensor(ids, dtype=torch.long)


def resting_places(view: PatternView, separators: torch.Tensor) -> Target:
    keys = view.batch.keys(view.layer)[0]
    return torch.isin(keys, separators.to(keys.device))[:, None] | (view.key_position == 0)


def sink_term(view: PatternView, separators: torch.Tensor) -> Term:
    term = view.attention_to(resting_places(view, separators))
    # A query that sees nothing else has no choice.
    return Term(term.values, term.chance, term.counted & (term.chance < 1 - 1e-6))
