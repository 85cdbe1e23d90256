"""`manyheads.mask`."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from manyheads.analysis.outputs import head_outputs
from manyheads.api.capture import nodes_of
from manyheads.data.chats import chat_text
from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Columns, Record, read_records
from manyheads.heads import HeadId, parse_heads, require_known
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model, unwrap
from manyheads.models.batch import Example
from manyheads.models.hooks.attached import user_context
from manyheads.models.hooks.nodes import Nodes
from manyheads.models.hooks.positions import Span
from manyheads.models.hooks.sites import ablated, recording
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel

_TOKENS = 2048
_CONTEXT = 128


@contextmanager
def mask(
    model: Any,
    heads: str | Iterable[str],
    *,
    ablation: Literal["zero", "mean"] = "zero",
    per_position: bool = False,
    tokenizer: Any = None,
    data: Any = None,
    encoding: str | None = None,
) -> Iterator[None]:
    """Switch heads off for as long as the context lasts, as `head_mask` used to.

    With `ablation="mean"` each head gives its mean output over `data`, or over the built-in prose, instead of zero.
    With `per_position` it has one mean for each position, and `data` holds prompts of one template: texts, a file
    with one a line, or a tokenized batch.
    """
    if isinstance(heads, Mapping):
        raise ManyheadsError(
            "mask switches heads off, and would ignore the values of a mapping; give it a list of heads, "
            "or use manyheads.patch(model, {'L7H3': 0.5}) to scale or replace their outputs"
        )
    if ablation not in ("zero", "mean"):
        raise ManyheadsError(f"ablation is 'zero' or 'mean', not {ablation!r}")
    if ablation == "zero" and (data is not None or per_position):
        name = "per_position" if per_position else "data"
        raise ManyheadsError(f"{name} says how means are taken; add ablation='mean', or leave it out")
    if per_position and data is None:
        raise ManyheadsError("a mean per position is taken over prompts of one template; pass them as data")
    if heads is None:
        raise ManyheadsError("name the heads to switch off, such as ['L5H5', 'L6H9']")
    nodes, chosen = nodes_of(model), parse_heads(heads)
    require_known(chosen, list(nodes.heads.values()))

    masking: AbstractContextManager[None]
    if ablation == "zero":
        masking = ablated(nodes.layers, chosen)
    elif per_position:
        with open_model(
            model, tokenizer, LoadOptions(), needs_text=not isinstance(data, Mapping), full_precision=False
        ) as hooked:
            means = _position_means(hooked, _template_examples(hooked, data, encoding), chosen)
        masking = _replaced_by_position(nodes, means)
    else:
        with open_model(model, tokenizer, LoadOptions(), full_precision=False) as hooked:
            corpus = read_corpus(
                hooked, DataOptions(data, encoding=encoding), tokens=_TOKENS, context=_CONTEXT
            )
            outputs = head_outputs(hooked, hooked.batches(corpus.examples))
        for note in corpus.notes:
            warnings.warn(note, stacklevel=3)
        masking = ablated(hooked.layers, chosen, outputs.means)
    with user_context("mask", model, unwrap(model)), masking:
        yield


def _template_examples(hooked: HookedModel, data: Any, encoding: str | None) -> list[Example]:
    """Texts are tokenized as the user's own call of the tokenizer would, so that the positions agree."""
    if hooked.has_decoder:
        raise ManyheadsError("an encoder-decoder has two sequences of positions; leave out per_position")
    if isinstance(data, Mapping):
        if "input_ids" not in data or not torch.as_tensor(data.get("attention_mask", 1)).all():
            raise ManyheadsError(
                "a batch for means per position needs input_ids, and no padding; use one template"
            )
        rows = [torch.as_tensor(row).tolist() for row in data["input_ids"]]
    else:
        notes: list[str] = []
        records = read_records(data, Columns(), encoding=encoding, notes=notes)
        rows = [_token_ids(hooked, record, notes) for record in records if not record.is_empty()]
        for note in notes:
            warnings.warn(note, stacklevel=4)
    lengths = sorted({len(row) for row in rows})
    if len(lengths) != 1 or lengths[0] > hooked.context:
        raise ManyheadsError(
            f"a mean per position needs prompts of one length, within the model's context, and these have "
            f"{', '.join(map(str, lengths[:6])) or 'no'} tokens; mask and run the prompts of each length by themselves"
        )
    if isinstance(data, Mapping) and "token_type_ids" in data:
        segments = torch.as_tensor(data["token_type_ids"]).tolist()
        return [Example(*pair) for pair in zip(rows, segments, strict=True)]
    return [Example(row) for row in rows]


def _token_ids(hooked: HookedModel, record: Record, notes: list[str]) -> list[int]:
    if record.ids:
        return list(record.ids)
    if record.messages:
        return Tokenizing(hooked).token_ids(chat_text(hooked.tokenizer, record, notes))
    return hooked.tokenizer(record.text.rstrip("\r\n"))["input_ids"]


def _position_means(
    hooked: HookedModel, examples: Sequence[Example], heads: Collection[HeadId]
) -> dict[str, Tensor]:
    """Each head's mean output, as [position, d_head]."""
    layers = [layer for layer in hooked.layers if any(head in heads for head in layer.heads)]
    totals: dict[Layer, Tensor] = {}
    with recording(layers, "z") as outputs:
        for batch in hooked.batches(examples):
            hooked.run(batch)
            totals = {layer: totals.get(layer, 0) + z.float().sum(0) for layer, z in outputs.items()}
    return {
        str(head): total[:, index] / len(examples)
        for layer, total in totals.items()
        for index, head in enumerate(layer.heads)
        if head in heads
    }


def _replaced_by_position(nodes: Nodes, means: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """Tokens that are generated after the template get the mean of its last position."""
    has_fitted: set[str] = set()

    def replace(head: str, _: str, z: Tensor, span: Span) -> Tensor:
        length = len(means[head])
        if span.prompt_length == length:
            has_fitted.add(head)
        # A loop of the user's own may run the template again with each token that it has added.
        if span.prompt_length < length or head not in has_fitted:
            raise ManyheadsError(
                f"the means are of prompts of {length} tokens, and the input has {span.prompt_length}; use the same "
                "template and the same special tokens for both, or pass the tokenized batch as data"
            )
        positions = torch.arange(span.start, span.end, device=z.device).clamp(max=length - 1)
        return means[head].to(z)[positions].expand_as(z)

    return nodes.hooked(dict.fromkeys(means, ("z",)), replace)
