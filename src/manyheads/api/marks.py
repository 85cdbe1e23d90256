"""`manyheads.marks`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from manyheads.api.trace import PromptSource, given_prompts
from manyheads.data.marks import last_position, marked_positions
from manyheads.errors import ManyheadsError
from manyheads.files.text.prompts import END


def marks(
    prompts: PromptSource, tokenizer: Any, batch: Mapping[str, Any] | Tensor
) -> dict[str, Bool[Tensor, "batch position"]]:
    """Where each mark lies in a batch, as a mask with one true position a row.

    `prompts` are the rows that `trace` takes, and `batch` is what the tokenizer made of them, or its `input_ids`, with
    padding on either side. A mask serves as `positions` in `patch`, and as an index into what `capture` saw.
    """
    rows = given_prompts(prompts, with_answers=False)
    ids = torch.atleast_2d(torch.as_tensor(batch["input_ids"] if isinstance(batch, Mapping) else batch))
    if len(ids) != len(rows):
        raise ManyheadsError(
            f"there are {len(rows)} prompts, and the batch has {len(ids)} rows; give one for each"
        )
    masks: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(ids, dtype=torch.bool))
    for index, (row, tokens) in enumerate(zip(rows, ids.tolist(), strict=True)):
        last = last_position(tokenizer, row, tokens)
        for name, position in (marked_positions(tokenizer, row, tokens) | {END: last}).items():
            masks[name][index, position] = True
    return dict(masks)
