"""What people add to a table or to JSON when they type it, or paste it from a chat."""

import re
from collections.abc import Iterator

_FENCE = "```"
# A string is matched only so that nothing inside it is.
_STRING_OR_EXTRA = re.compile(r'("(?:[^"\\\n]++|\\.)*+"?)|//.*(?=\n)|,(?=(?:\s|//.*)*+[}\]])')


def strict_json(text: str, *, is_whole: bool = True) -> str:
    """Without `//` comments and trailing commas. Every line keeps its number, and a comment that may go on stays."""
    return _STRING_OR_EXTRA.sub(r"\1", text + "\n" * is_whole)[: -1 if is_whole else None]


def unfenced(pieces: Iterator[str]) -> Iterator[str]:
    """Without a Markdown code fence around the whole text. One inside a cell stays."""
    first = next(pieces, "")
    if not first.startswith(_FENCE):
        yield from filter(None, [first])
        yield from pieces
        return
    yield "\n"
    closing: list[str] = []
    for piece in pieces:
        if closing and piece.strip():
            yield from closing
            closing = []
        if closing or piece.strip() == _FENCE:
            closing.append(piece)
        else:
            yield piece
