"""Text to token ids, with one rule for special tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.models.batch import Example
from manyheads.models.model import HookedModel


@dataclass(frozen=True)
class Encoded:
    """A text's tokens, each with the characters that it covers. Added special tokens cover none."""

    text: str
    ids: list[int]
    spans: list[tuple[int, int]]

    @property
    def example(self) -> Example:
        return Example(self.ids)

    def covering(self, start: int, end: int) -> list[int]:
        """The positions of the tokens that overlap these characters."""
        return [index for index, (first, last) in enumerate(self.spans) if first < end and last > start]


@dataclass(frozen=True)
class Tokenizing:
    """Probes, prompts and shown text start with exactly one BOS in a causal model that has one, or none if
    `bos` is off. Running text follows the tokenizer's own habit."""

    hooked: HookedModel
    bos: bool = True

    @property
    def tokenizer(self) -> Any:
        return self.hooked.tokenizer

    @cached_property
    def default_specials(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        encoding = self.tokenizer("a", return_special_tokens_mask=True)
        ids, added = encoding["input_ids"], encoding["special_tokens_mask"]
        first = added.index(0) if 0 in added else len(ids)
        return ids[:first], [
            token for token, special in zip(ids[first:], added[first:], strict=True) if special
        ]

    @cached_property
    def probe_specials(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after a probe."""
        if not self.hooked.causal:
            return self.default_specials
        bos_id = self.tokenizer.bos_token_id
        return self.default_specials[0][:1] or [bos_id] * (bos_id is not None) if self.bos else [], []

    @cached_property
    def special_ids(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {*self.tokenizer.all_special_ids, *(token for token, entry in added.items() if entry.special)}

    @cached_property
    def ordinary_ids(self) -> list[int]:
        size = min(len(self.tokenizer), self.hooked.vocabulary_size)
        return [token for token in range(size) if token not in self.special_ids]

    def token_ids(self, text: str) -> list[int]:
        """A text's tokens with nothing added."""
        return self.checked(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def with_probe_specials(self, ids: Sequence[int]) -> list[int]:
        before, after = self.probe_specials
        return _between(before, ids, after)

    def with_default_specials(self, ids: Sequence[int]) -> list[int]:
        before, after = self.default_specials
        return _between(before, ids, after)

    def encode(self, text: str) -> Encoded:
        """A probe, prompt or shown text."""
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        bare = self.checked(encoding["input_ids"])
        # Tokenizers written in Python give no offsets.
        spans = [tuple(span) for span in encoding.get("offset_mapping", [(0, 0)] * len(bare))]
        ids, after = self.with_probe_specials(bare), len(self.probe_specials[1])
        return Encoded(text, ids, [(0, 0)] * (len(ids) - len(bare) - after) + spans + [(0, 0)] * after)

    def labels(self, encoded: Encoded) -> list[str]:
        """A readable label for each token. Pieces of one character read `東¹`, `東²`."""
        labels = []
        for index, (token, (start, end)) in enumerate(zip(encoded.ids, encoded.spans, strict=True)):
            decoded = self.tokenizer.decode([token])
            if token in self.special_ids or start == end:
                labels.append(decoded.replace("\ufffd", "·") or " ")
                continue
            # Some tokenizers trim the space before a word from its span; the label keeps it.
            previous_end = encoded.spans[index - 1][1] if index else 0
            label = encoded.text[previous_end if encoded.text[previous_end:start] == " " else start : end]
            sharing = encoded.covering(end - 1, end)
            if len(sharing) == 1:
                sharing = encoded.covering(start, start + 1)
            if len(sharing) > 1 and "\ufffd" in decoded:
                label += "¹²³⁴"[min(sharing.index(index), 3)]
            labels.append(label if len(sharing) == 1 or decoded.strip() else " ")
        return labels

    def checked(self, ids: list[int]) -> list[int]:
        if max(ids, default=0) >= self.hooked.vocabulary_size:
            raise ManyheadsError(
                f"the tokenizer gave the id {max(ids)}, and the model has {self.hooked.vocabulary_size} tokens; "
                "use the tokenizer that belongs to this model"
            )
        return ids


def _between(before: list[int], ids: Sequence[int], after: list[int]) -> list[int]:
    # A text that already starts with its BOS, as a chat template's does, gets no second one.
    return [*([] if list(ids[: len(before)]) == before else before), *ids, *after]
