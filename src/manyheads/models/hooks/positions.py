"""Where in the sequence a forward pass lies. Under a cache that is not its start, and `generate` may read a prompt in
chunks, or together with guessed tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache

from manyheads.models.hooks.attached import SharedSetup, before_forward, overridden
from manyheads.models.hooks.blocks import stream_argument
from manyheads.models.layers import Layer


@dataclass(frozen=True)
class Span:
    """Absolute positions of one tensor in one forward pass."""

    start: int  # of its first row: a query, or for k and v a key
    new_start: int  # of its first row that did not come from the cache
    first_key: int  # of a pattern's first column
    end: int  # the tokens so far; a static cache has empty slots beyond it
    keys_end: int  # the same for the keys, which differs in cross-attention
    prompt_length: (
        int  # the tokens that `generate` was given, or else those of the pass that began the sequence
    )
    prompts: int  # the rows that the user gave, each of which a beam search repeats


@dataclass
class _Prompt:
    """What `generate` is working on."""

    rows: int = 0  # none, outside `generate`
    length: int = 0
    is_being_read: bool = False
    open_calls: int = 0  # more than one where a model drafts tokens for itself

    def note(self, ids: Any, inputs: Mapping[str, Any], *, is_encoder_decoder: bool) -> None:
        # The mask comes first, since it covers the tokens of a cache that was passed in too.
        given = inputs.get("attention_mask"), inputs.get("inputs_embeds"), ids
        if is_encoder_decoder:
            given = inputs.get("decoder_input_ids"), None, ids
        self.length = next((tensor.shape[1] for tensor in given if isinstance(tensor, Tensor)), 0)


@contextmanager
def _watching_generate(model: Any) -> Iterator[_Prompt]:
    prompt = _Prompt()
    if not hasattr(model, "_prefill"):
        yield prompt
        return
    own_generate, own_prefill = model.generate, model._prefill
    note = partial(prompt.note, is_encoder_decoder=model.config.is_encoder_decoder)

    @wraps(own_generate)
    def generate(*arguments: Any, **keywords: Any) -> Any:
        if not prompt.open_calls:
            ids = arguments[0] if arguments else keywords.get("inputs", keywords.get(model.main_input_name))
            note(None if model.config.is_encoder_decoder else ids, keywords)
            first = keywords.get("inputs_embeds") if ids is None else ids
            prompt.rows = 1 if first is None else len(first)
        prompt.open_calls += 1
        try:
            return own_generate(*arguments, **keywords)
        finally:
            prompt.open_calls -= 1

    # This is reached also from a `generate` that the user took hold of before the hooks were added.
    def prefill(ids: Tensor, config: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        if prompt.open_calls <= 1:
            if not prompt.open_calls or model.config.is_encoder_decoder:
                note(ids, inputs)
            prompt.rows = len(ids) // max(config.num_beams or 1, config.num_return_sequences or 1)
            prompt.is_being_read = True
        try:
            return own_prefill(ids, config, inputs, *arguments, **keywords)
        finally:
            prompt.is_being_read = False

    with overridden(model, "generate", generate), overridden(model, "_prefill", prefill):
        yield prompt


_prompts = SharedSetup(_watching_generate)


@dataclass
class Progress:
    """Follows the passes of one stack of blocks."""

    prompt: _Prompt | None  # None for an encoder, which reads its input at once
    start: int = 0
    prompt_length: int = 0
    prompts: int = 0  # none, where `generate` has not repeated any row

    def begin(self, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Called before the stack's first block, when no layer of the cache has this pass's tokens."""
        cache = next((value for value in (*arguments, *keywords.values()) if isinstance(value, Cache)), None)
        self.start = 0 if cache is None else int(cache.get_seq_length())
        end = self.start + stream_argument(arguments, keywords).shape[1]
        prompt = self.prompt
        if prompt and prompt.is_being_read:
            prompt.length = max(prompt.length, end)  # prompt tuning adds tokens of its own
        if prompt and (prompt.is_being_read or prompt.open_calls):
            self.prompt_length, self.prompts = prompt.length or 1, prompt.rows
        elif not self.start or not self.prompt_length:
            self.prompt_length, self.prompts = end, 0

    def span(
        self, rows: int, queries: int, keys: int, *, is_keyed: bool = False, is_cross: bool = False
    ) -> Span:
        """For a tensor with a row for each new token, or with `is_keyed` for each key."""
        end, prompts = self.start + queries, self.prompts or rows
        if is_cross and is_keyed:
            return Span(0, 0, 0, keys, keys, keys, prompts)
        keys_end = keys if is_cross else end
        first_key = max(keys_end - keys, 0)  # a sliding window has dropped the keys before it
        start = first_key if is_keyed else self.start
        return Span(start, self.start, first_key, end, keys_end, self.prompt_length, prompts)


@contextmanager
def following(layers: Sequence[Layer]) -> Iterator[dict[bool, Progress]]:
    """Follow a model, of which these are all the layers. There is one `Progress` for each value of `in_decoder`."""
    progress = {}
    with ExitStack() as hooks:
        prompt = hooks.enter_context(_prompts.on(layers[0].model))
        for layer in layers:
            if layer.in_decoder not in progress:
                progress[layer.in_decoder] = Progress(None if layer.stack == "enc" else prompt)
                first = (*layer.blocks_before, layer.block)[0] if layer.spec else layer.attention
                hooks.enter_context(before_forward(first, progress[layer.in_decoder].begin))
        yield progress
