"""Head ids: `L5H10`, or `enc.L2H3`, `dec.L2H3` and `cross.L2H3` in an encoder-decoder; CLIP's towers are
`vision.` and `text.`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from manyheads.errors import ManyheadsError

_STACK = r"(?:(enc|dec|cross|vision|text)\.)?"
_ID = re.compile(rf"{_STACK}(?:l([0-9]{{1,9}})h|([0-9]{{1,9}})\.)([0-9]{{1,9}})", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, order=True)
class HeadId:
    """A head's position in the original model. `stack` is empty unless the model has several kinds of attention."""

    stack: str
    layer: int
    head: int

    def __str__(self) -> str:
        return f"{layer_name(self.stack, self.layer)}H{self.head}"


def layer_name(stack: str, layer: int) -> str:
    return f"{stack}.L{layer}" if stack else f"L{layer}"


def parse_head(text: str) -> HeadId:
    if not isinstance(text, str):
        # The number 5.10 is 5.1, which is another head.
        raise ManyheadsError(f"a head id is a string such as 'L5H10' or '5.10', not {text!r}")
    match = _ID.fullmatch(text.strip())
    if match is None:
        raise ManyheadsError(
            f"{text!r} is not a head id; write L5H10, 5.10 or, in an encoder-decoder, enc.L2H3"
        )
    stack, layer, dotted_layer, head = match.groups()
    return HeadId((stack or "").lower(), int(layer or dotted_layer), int(head))


def parse_heads(heads: str | Iterable[str]) -> list[HeadId]:
    """Read ids from a list, or from one string with commas or spaces between them. Repeats count once."""
    if isinstance(heads, str):
        heads = [word for word in re.split(r"[\s,;]+", heads) if word]
    return list(dict.fromkeys(parse_head(word) for word in heads))


def require_known(wanted: Iterable[HeadId], known: Sequence[HeadId]) -> None:
    unknown = [str(head) for head in wanted if head not in known]
    if unknown:
        stacks = [list(heads) for _, heads in groupby(sorted(known), lambda head: head.stack)]
        ranges = ", ".join(f"{heads[0]} to {heads[-1]}" for heads in stacks)
        raise ManyheadsError(f"this model has no head {', '.join(unknown)}; its heads run from {ranges}")
