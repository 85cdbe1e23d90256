"""Users' files as text: gzipped or not, in any common encoding, with any line endings."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note

STANDARD_INPUT = Path("-")
RECORD_LIMIT = 64 * 1024**2
_START_BYTES = 256 * 1024
_PIECE_CHARACTERS = 2048
_LIKELY_ENCODING = re.compile(r"utf-.*|windows-125[012]|iso-8859-1|cp932|shift_jis|gb\d+|cp949|euc-kr")
_UNDECODED = re.compile("[\udc80-\udcff]")  # A byte that does not fit the encoding becomes such a surrogate.
_PADDING = re.compile(r'\0(?<!\0\0)\0*+(?=[\n\t,;|"])')  # Fixed-width exports fill a text up with NULs.


class _Peekable(io.BufferedReader):
    def close(self) -> None:
        """What it reads is closed by whoever opened it, and standard input stays open."""


def file_name(path: Path) -> str:
    """What messages call this file."""
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A file or standard input, unzipped. `peek()` gives its start, even of a pipe."""
    with (
        reporting_read_errors(file_name(path)),
        nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file,
    ):
        stream = _Peekable(cast(io.BufferedReader, file), _START_BYTES)
        zipped = stream.peek().startswith(b"\x1f\x8b")
        yield _Peekable(gzip.GzipFile(fileobj=stream), _START_BYTES) if zipped else stream


def check_encoding(encoding: str | None) -> None:
    try:
        b" ".decode("utf-8" if encoding is None else encoding, errors="ignore")
    except (LookupError, TypeError, ValueError):
        raise ManyheadsError(
            f"--encoding {encoding!r} is not a text encoding; give one such as utf-8, cp1250 or shift_jis"
        ) from None


def decode(stream: Any, name: str, encoding: str | None, notes: list[str] | None = None) -> Iterator[str]:
    """The text a line at a time, and a long line in several pieces. Every line ending becomes `\\n`."""
    check_encoding(encoding)
    encoding = encoding or _detect_encoding(stream.peek(), name, notes)
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    line = 1
    while piece := text.readline(_PIECE_CHARACTERS):
        piece = _PADDING.sub("", piece)
        if "\0" in piece or (not piece.isascii() and _UNDECODED.search(piece)):
            raise ManyheadsError(
                f"{name} line {line} holds binary data (a NUL) or bytes that are not {encoding}; "
                "save it as UTF-8 text, or name its encoding with --encoding"
            )
        line += piece.endswith("\n")
        if piece := piece.replace("\ufeff", ""):  # Files joined with `cat` have this mark at each seam.
            yield piece


def _detect_encoding(start: bytes, name: str, notes: list[str] | None) -> str:
    with suppress(UnicodeError):
        if "\0" not in codecs.getincrementaldecoder("utf-8")().decode(start, final=len(start) < _START_BYTES):
            return "utf-8"
    import chardet

    guesses = (str(guess["encoding"]).lower() for guess in chardet.detect_all(start, ignore_threshold=True))
    encoding = codecs.lookup(next(filter(_LIKELY_ENCODING.fullmatch, guesses), "utf-8")).name
    if not encoding.startswith("utf"):
        add_note(
            notes, f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, give --encoding."
        )
    return encoding


def whole_lines(pieces: Iterator[str], name: str) -> Iterator[str]:
    for number, piece in enumerate(pieces, start=1):
        parts = [piece]
        size = len(piece)
        while not piece.endswith("\n") and (piece := next(pieces, "")):
            parts.append(piece)
            size += len(piece.removesuffix("\n"))
            check_record_size(size, f"{name} line {number}")
        yield "".join(parts)


def check_record_size(size: int, where: str) -> None:
    if size > RECORD_LIMIT:
        raise ManyheadsError(
            f"{where} is longer than {RECORD_LIMIT >> 20} MiB, the limit for one line or record; "
            "split it into shorter lines, or into JSON Lines with one record a line"
        )


@contextmanager
def reporting_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ManyheadsError(f"{name} does not exist; check the path") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        raise ManyheadsError(f"{name} is damaged or unfinished ({error}); save or fetch it again") from error
    except OSError as error:
        raise ManyheadsError(f"cannot read {name}: {error.strerror}; check the path") from error
