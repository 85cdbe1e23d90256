"""What a reader tells the user: how it took a file, and what it left unused.

Every reader takes a list, `notes`, and appends sentences to it as it reads. A file that is used whole, and needed no
decision, adds none.
"""

_MOST_NOTES = 30
_MORE = "Further notes on the input are left out."


def add_note(notes: list[str] | None, note: str) -> None:
    """Add a note once. A folder of many files must not bury the result in notes."""
    if notes is None or note in notes or _MORE in notes:
        return
    notes.append(note if len(notes) < _MOST_NOTES else _MORE)
