"""Text to token ids, with one rule for special tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.models.batch import Example
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel

_LONGEST_CHARACTER = 4  # in bytes
_START_OF_TURN = "<|im_start|>"
_BETWEEN_DOCUMENTS = "<|endoftext|>"


@dataclass(frozen=True)
class Encoded:
    """A text's tokens, each with the characters that it covers. Added special tokens cover none."""

    text: str
    ids: list[int]
    spans: list[tuple[int, int]]
    type_ids: list[int] | None = None

    @property
    def example(self) -> Example:
        return Example(self.ids, self.type_ids)

    def covering(self, start: int, end: int) -> list[int]:
        """The positions of the tokens that overlap these characters."""
        return [index for index, (first, last) in enumerate(self.spans) if first < end and last > start]


class Tokenizing:
    """Probes, prompts and shown text start with exactly one BOS in a causal model that has one, or none if
    `bos` is off. Running text gets the special tokens that the tokenizer adds by default."""

    def __init__(self, hooked: HookedModel, bos: bool = True) -> None:
        if hooked.medium != Medium.TEXT:
            raise ManyheadsError(
                f"this works on text, and {hooked.name} reads {hooked.medium}; inspect, rank, prune, heal and "
                "compare work on it"
            )
        self.hooked = hooked
        self.bos = bos
        self.tokenizer = tokenizer = hooked.tokenizer
        # Each is the special tokens before a text, and those after it.
        self.default_specials = _default_specials(tokenizer)
        self.probe_specials = self.default_specials
        if hooked.causal:
            first = self.default_specials[0][:1] or _start_of_text(tokenizer)
            self.probe_specials = (first if bos else [], [])
        added = [token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special]
        self.special_ids = {*tokenizer.all_special_ids, *added}
        self._pair_separator = _pair_separator(tokenizer, self.special_ids)
        size = min(len(tokenizer), hooked.vocabulary_size)
        self.ordinary_ids = [token for token in range(size) if token not in self.special_ids]

    def notes(self) -> list[str]:
        """For a result's notes: that turning `bos` off changed nothing, if so."""
        if self.bos or Tokenizing(self.hooked).probe_specials != self.probe_specials:
            return []
        reason = "its tokenizer has no BOS token" if self.hooked.causal else "it is not a causal model"
        return [f"--no-bos changes nothing for {self.hooked.name}, as {reason}."]

    def token_ids(self, text: str) -> list[int]:
        """A text's tokens with nothing added."""
        return self.checked(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def segments(self, ids: Sequence[int]) -> list[int] | None:
        """The token type ids of a pair that was typed with its separator, as in `A [SEP] B`; None for one text."""
        if self._pair_separator not in ids:
            return None
        second = ids.index(self._pair_separator) + 1
        if second == len(ids):
            return None
        return [0] * second + [1] * (len(ids) - second)

    def with_probe_specials(self, ids: Sequence[int]) -> list[int]:
        before, after = self._lacking_probe_specials(ids)
        return [*before, *ids, *after]

    def with_default_specials(self, ids: Sequence[int]) -> list[int]:
        before, after = _lacking(self.default_specials, ids)
        return [*before, *ids, *after]

    def encode(self, text: str) -> Encoded:
        """A probe, prompt or shown text."""
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        bare = self.checked(encoding["input_ids"])
        # Tokenizers written in Python give no offsets.
        spans = [tuple(span) for span in encoding.get("offset_mapping", [(0, 0)] * len(bare))]
        before, after = self._lacking_probe_specials(bare)
        ids = [*before, *bare, *after]
        return Encoded(text, ids, [(0, 0)] * len(before) + spans + [(0, 0)] * len(after), self.segments(ids))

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

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's part of the decoded text. A character that spans several tokens goes to the last of them."""
        pieces = []
        start = done = 0
        for end in range(1, len(ids) + 1):
            # A token is decoded behind the one before, since that decides its leading space.
            before, text = (
                self.tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)
                for stop in (done, end)
            )
            if text.endswith("\ufffd") and end - done < _LONGEST_CHARACTER and end < len(ids):
                pieces.append("")
            else:
                pieces.append(text[len(before) :].replace("\ufffd", "·"))
                start, done = done, end
        return pieces

    def checked(self, ids: list[int]) -> list[int]:
        if max(ids, default=0) >= self.hooked.vocabulary_size:
            raise ManyheadsError(
                f"the tokenizer gave the id {max(ids)}, and the model has {self.hooked.vocabulary_size} tokens; "
                "use the tokenizer that belongs to this model"
            )
        return ids

    def _lacking_probe_specials(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        before, after = _lacking(self.probe_specials, ids)
        opens_a_chat = self.hooked.causal and list(ids[:1]) == [self.tokenizer.bos_token_id]
        return [] if opens_a_chat else before, after


def _start_of_text(tokenizer: Any) -> list[int]:
    """The token to put before a plain text, for a tokenizer that adds none by itself.

    Tuning for ChatML may rename the BOS to the token that opens each turn. A plain text is no turn, so it follows the
    token between documents, as it does in the base model. The two models are then measured on the same tokens.
    """
    start = tokenizer.bos_token_id
    if tokenizer.bos_token == _START_OF_TURN:
        start = tokenizer.get_added_vocab().get(_BETWEEN_DOCUMENTS)
    return [] if start is None else [start]


def _default_specials(tokenizer: Any) -> tuple[list[int], list[int]]:
    encoding = tokenizer("a", return_special_tokens_mask=True)
    ids = encoding["input_ids"]
    added = encoding["special_tokens_mask"]
    first = added.index(0) if 0 in added else len(ids)
    return ids[:first], [token for token, special in zip(ids[first:], added[first:], strict=True) if special]


def _pair_separator(tokenizer: Any, special_ids: set[int]) -> int | None:
    """The token after which the second segment begins, if the tokenizer gives a pair two segments."""
    if "token_type_ids" not in tokenizer.model_input_names:
        return None
    encoding = tokenizer("a", "b")
    types = encoding["token_type_ids"]
    separator = encoding["input_ids"][types.index(1) - 1] if 1 in types else None
    return separator if separator in special_ids else None


def _lacking(specials: tuple[list[int], list[int]], ids: Sequence[int]) -> tuple[list[int], list[int]]:
    """A text that already has its special tokens, as a chat template's or a typed pair may, gets no second ones."""
    before, after = specials
    has_start = list(ids[: len(before)]) == before
    has_end = list(ids[len(ids) - len(after) :]) == after
    return [] if has_start else before, [] if has_end else after
