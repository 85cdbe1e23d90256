"""The model under study with its tokenizer, and the few ways in which the rest of manyheads runs it."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.files.source import Source
from manyheads.heads import HeadId
from manyheads.models.batch import Batch, Example
from manyheads.models.discovery import find_layers
from manyheads.models.kinds import LANGUAGE_MODELS, Kind, kind_of
from manyheads.models.layers import Layer
from manyheads.models.media import Medium, image_embedding, media_inputs, medium_of, noise_example
from manyheads.models.pooling import Pooling
from manyheads.models.text_format import TextFormat

BATCH_TOKENS = 512
_UNLIMITED = 10**9


class _StopForward(BaseException):
    """Ends a forward pass whose remainder nobody needs."""


@dataclass(eq=False)
class HookedModel:
    model: Any
    tokenizer: Any  # for images or sound, the processor
    name: str
    untrained: str | None = None  # why its task head's outputs mean nothing, if so
    stored_dtype: torch.dtype = torch.float32  # the checkpoint's, whatever it computes in now
    notes: list[str] = field(default_factory=list)  # for a verb's result, on the model as it was loaded
    source: Source | None = None  # where its files are, if it came from a checkpoint
    # What sentence-transformers does before the model, and after it.
    text_format: TextFormat | None = None
    pooling: Pooling | None = None
    layers: list[Layer] = field(init=False)
    kind: Kind = field(init=False)
    medium: Medium = field(init=False)

    def __post_init__(self) -> None:
        self.layers = find_layers(self.model)
        self.medium = medium_of(self.model, self.layers)
        self.kind = kind_of(self.model)
        if self.pooling:
            self.kind = self.pooling.kind
        elif self.kind == Kind.FEATURES and self.medium == Medium.IMAGES:
            self.kind = Kind.EMBEDDING

    @property
    def embeds_text(self) -> bool:
        return self.pooling is not None and self.kind == Kind.EMBEDDING

    @property
    def text_tokenizer(self) -> Any:
        """The tokenizer itself, also from inside a processor. A model that reads only images has none."""
        return self.tokenizer if self.medium == Medium.TEXT else getattr(self.tokenizer, "tokenizer", None)

    def vocabulary(self) -> dict[str, int]:
        return {} if self.text_tokenizer is None else self.text_tokenizer.get_vocab()

    def noise_batch(self) -> Batch:
        """One image or recording of noise."""
        example = noise_example(self.model, self.medium, has_text=self.layers[-1].in_decoder)
        return self.batches([example])[0]

    @property
    def heads(self) -> list[HeadId]:
        return [head for layer in self.layers for head in layer.heads]

    @property
    def live_layers(self) -> list[Layer]:
        """The layers that still have heads."""
        return [layer for layer in self.layers if layer.head_ids]

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def has_decoder(self) -> bool:
        """Whether it is an encoder-decoder."""
        return any(layer.stack == "dec" for layer in self.layers)

    @property
    def causal(self) -> bool:
        """Whether `Example.ids` are read from left to right."""
        return self.layers[0].causal

    @property
    def vocabulary_size(self) -> int:
        if self.medium == Medium.IMAGES:
            return getattr(self.model.config.get_text_config(), "vocab_size", 0)
        return self.model.get_input_embeddings().weight.shape[0]

    @property
    def d_model(self) -> int:
        return self.model.config.get_text_config().hidden_size

    @property
    def context(self) -> int:
        """The most tokens that the model takes at once."""
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED
        # RoBERTa counts positions from just past its padding index.
        positions = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        padding_index = getattr(positions, "padding_idx", None)
        return limit if padding_index is None else limit - padding_index - 1

    @property
    def decoder_start_id(self) -> int:
        start = getattr(self.model.config, "decoder_start_token_id", None)
        return (self._pad_id or 0) if start is None else start

    @property
    def end_ids(self) -> list[int]:
        ends = getattr(self.model.config.get_text_config(), "eos_token_id", None)
        ends = ends if isinstance(ends, list) else [ends]
        return [end for end in ends if end is not None and end < self.vocabulary_size]

    @property
    def output_width(self) -> int:
        """The tokens, classes or features that it gives for each prediction."""
        if self.kind in LANGUAGE_MODELS:
            return self.vocabulary_size
        if self.pooling:
            return self.pooling.width
        return self.d_model if self.kind in (Kind.FEATURES, Kind.EMBEDDING) else len(self.labels)

    @property
    def cache_argument(self) -> str:
        """A checkpoint's own code may still have the name that transformers gave up."""
        return "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    @property
    def labels(self) -> dict[int, str]:
        named = dict(self.model.config.id2label or {})
        if self.pooling and self.kind != Kind.EMBEDDING and len(named) != self.pooling.width:
            return {index: f"LABEL_{index}" for index in range(self.pooling.width)}
        return named

    @property
    def _pad_id(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "pad_token_id", None)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def config_fields(self) -> dict[str, Any]:
        """The config, as `config.json` would hold it."""
        return self.model.config.to_dict()

    def batches(self, examples: Sequence[Example], tokens: int = BATCH_TOKENS) -> list[Batch]:
        """Group examples, in order, into batches of about `tokens` positions. A decoder without a text of its
        own reads the encoder's."""
        pad_id = self._pad_id
        if pad_id is None or not 0 <= pad_id < self.vocabulary_size:
            pad_id = 0
            if self.causal and self.kind in (Kind.CLASSIFIER, Kind.MULTI_LABEL, Kind.REGRESSOR):
                tokens = 0  # it finds each row's last token by the pad id, so it takes one row at a time
        groups: list[list[Example]] = []
        longest = 0
        for example in examples:
            if self.has_decoder and example.decoder_ids is None:
                mirrored = [self.decoder_start_id, *example.ids[:-1]]
                example = Example(example.ids, None, mirrored, example.targets, example.label)
            longest = max(longest, len(example))
            if not groups or longest * (len(groups[-1]) + 1) > tokens:
                groups.append([])
                longest = len(example)
            groups[-1].append(example)
        return [Batch.of(group, pad_id, self.device) for group in groups]

    def run(self, batch: Batch, until: nn.Module | None = None) -> None:
        """Run for the sake of hooks: through `until`, or the last attention, and no further."""
        last = self.layers[-1]
        if until is None and last.turn == (0, 1):
            until = last.out if last.out_path else last.attention
        with _stopping_after(until):
            self._call(batch)

    def outputs(self, batch: Batch, positions: Bool[Tensor, "batch position"] | None = None) -> Tensor:
        """The task head's outputs in float32, with the last axis over tokens, classes or features.

        With `positions` there is one row for each, and a language model computes no other logits.
        """
        selected = False

        def select(_: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            nonlocal selected
            selected = True
            return given[0][cast(Tensor, positions).to(given[0].device)][None]

        with ExitStack() as hooks:
            if positions is not None and self.kind in LANGUAGE_MODELS:
                hooks.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(select))
            output = self._call(batch)
        result = self._answer(output, batch)
        if positions is not None:
            # A replay may skip the unembedding, and with it the hook.
            result = result.squeeze(0) if selected else result[positions]
        require_finite(result, "outputs")
        return result.float()

    def _answer(self, output: Any, batch: Batch) -> Tensor:
        if self.kind == Kind.SPANS:
            return torch.stack([output[0], output[1]], 1).to(self.device)
        if self.pooling:
            return self.pooling.embed(output[0].to(self.device).float(), batch.mask)
        return (image_embedding(output) if self.kind == Kind.EMBEDDING else output[0]).to(self.device)

    def _call(self, batch: Batch) -> Any:
        if self.medium != Medium.TEXT:
            return self.model(**media_inputs(batch, self.medium, self.model.dtype))
        inputs: dict[str, Any] = {"input_ids": batch.ids, "attention_mask": batch.mask.long()}
        accepted = inspect.signature(self.model.forward).parameters
        if batch.type_ids is not None and "token_type_ids" in accepted:
            inputs["token_type_ids"] = batch.type_ids
        if batch.positions is not None:
            inputs["position_ids"] = batch.positions
        if self.kind == Kind.RANKER:
            inputs = {name: tensor[:, None] for name, tensor in inputs.items()}
        if batch.decoder_ids is not None and batch.decoder_mask is not None:
            inputs |= {
                "decoder_input_ids": batch.decoder_ids,
                "decoder_attention_mask": batch.decoder_mask.long(),
            }
        if "use_cache" in accepted or any(layer.causal for layer in self.layers):
            inputs["use_cache"] = False
        return self.model(**inputs)


@contextmanager
def _stopping_after(module: nn.Module | None) -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise _StopForward

    with ExitStack() as hooks, suppress(_StopForward):
        if module is not None:
            hooks.enter_context(module.register_forward_hook(stop))
        yield


def require_finite(values: Tensor, what: str) -> None:
    # One pass and no copy: a NaN or an infinity anywhere reaches one of the two ends.
    if values.numel() and not torch.stack(values.detach().aminmax()).isfinite().all():
        raise ManyheadsError(
            f"the model's {what} are not finite; half precision overflows in some models, so try --dtype fp32, "
            "and check that its weights hold no NaN"
        )
