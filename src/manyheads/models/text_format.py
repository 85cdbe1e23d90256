"""What sentence-transformers does before a transformer: the prompt, the chat template and the limit on length."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from manyheads.models.batch import Example


@dataclass(frozen=True)
class Chat:
    """The texts go through the tokenizer's chat template."""

    structured: bool  # a message's content is a list of parts, and not a string
    options: dict[str, Any]  # for `apply_chat_template`

    def message(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}] if self.structured else text}


@dataclass(frozen=True)
class TextFormat:
    most_tokens: int
    prompt: str  # the default one, which stands before every text
    named_prompts: list[str]  # the others, such as one for queries and one for documents
    lower_case: bool
    chat: Chat | None
    pairs: bool  # a cross-encoder reads a pair as one input

    def encode(self, tokenizer: Any, text: str, pair: str | None = None, limit: int | None = None) -> Example:
        """The tokens that the library's `encode` or `predict` would feed, and no more than `limit`."""
        limit = min(limit or self.most_tokens, self.most_tokens)
        encoding = self._tokenized(tokenizer, text, pair, limit)
        ids = encoding["input_ids"]
        if self.chat and len(ids) == limit:
            # The template's last tokens are where such a model is read, so they outlast the text's.
            _, after = self.frame(tokenizer, is_pair=pair is not None)
            ids = [*ids[: max(0, limit - len(after))], *after][-limit:]
        return Example(ids, encoding.get("token_type_ids"))

    def frame(self, tokenizer: Any, *, is_pair: bool = False) -> tuple[list[int], list[int]]:
        """The tokens that stand before any text, the prompt's among them, and those after it."""
        short, long = (
            self._tokenized(tokenizer, text, text if is_pair else None, None)["input_ids"]
            for text in ("a", "b c d")
        )
        return _common_start(short, long), _common_start(short[::-1], long[::-1])[::-1]

    def prompt_tokens(self, tokenizer: Any) -> int:
        """The prompt's length with the special tokens before it. In a chat template the library counts none."""
        if self.chat or not self.prompt:
            return 0
        ids = self._tokenized(tokenizer, "", None, self.most_tokens)["input_ids"]
        return len(ids) - (ids[-1] in tokenizer.all_special_ids)

    def _tokenized(self, tokenizer: Any, text: str, pair: str | None, limit: int | None) -> Any:
        prompt = self.prompt
        if self.lower_case:
            prompt, text, pair = prompt.lower(), text.lower(), pair and pair.lower()
        cut = {"truncation": limit is not None, "max_length": limit}
        if self.chat is None:
            return tokenizer(prompt + text, pair, **cut)
        turns = {"system": prompt} if prompt else {}
        turns |= {"user": text} if pair is None else {"query": text, "document": pair}
        messages = [self.chat.message(role, content) for role, content in turns.items()]
        return tokenizer.apply_chat_template(messages, return_dict=True, **self.chat.options | cut)


def _common_start(first: list[int], second: list[int]) -> list[int]:
    return [
        token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ]
