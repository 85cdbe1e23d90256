"""What a reader tells the user: how it took a file, and what it left unused.

Every reader takes a list, `notes`, and appends sentences to it as it reads. A file that is used whole, and needed no
decision, adds none.
"""

import re
from collections.abc import Iterable

_SPLIT_ACCENT = re.compile("[\u0300-\u030c\u0327\u0328](?<=[A-Za-z].)")
_NO_BREAK_SPACES = re.compile(r"\xa0[^\s]+\xa0[^\s]+\xa0")
_MOST_NOTES = 30
_MORE = "Further notes on the input are left out."


def add_note(notes: list[str] | None, note: str) -> None:
    """Add a note once. A folder of many files must not bury the result in notes."""
    if notes is None or note in notes or _MORE in notes:
        return
    notes.append(note if len(notes) < _MOST_NOTES else _MORE)


def note_odd_characters(notes: list[str] | None, texts: Iterable[str], source: str) -> None:
    """Text is never altered. These look like ordinary text and are tokenized quite differently, so they get a note."""
    for text in texts:
        if text.isascii():
            continue
        if _SPLIT_ACCENT.search(text):
            add_note(
                notes,
                f"In {source} some accents stand apart from their letters (Unicode NFD), and were kept so.",
            )
        if _NO_BREAK_SPACES.search(text):
            add_note(notes, f"In {source} some words are separated by no-break spaces, and were kept so.")
