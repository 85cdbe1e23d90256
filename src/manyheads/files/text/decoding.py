"""Users' files as text: gzipped or not, in any common encoding, with any line endings."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from manyheads.errors import ManyheadsError
from manyheads.files.notes import add_note

STANDARD_INPUT = Path("-")
RECORD_LIMIT = 64 * 1024**2
_CHUNK_BYTES = 64 * 1024

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp932", "gb18030", "cp949"),
)
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    rb"%PDF-": "a PDF",
    rb"\{\\rtf": "an RTF document",
    rb"PK\x03\x04": "a zip archive or an office document",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected office document",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed with something other than gzip",
    rb"version https://git-lfs\.": "a Git LFS pointer to a file that was not downloaded",
}
_GIVE_TEXT = "give plain text, CSV, JSON Lines, xlsx or Parquet"


def file_name(path: Path) -> str:
    """What messages call this file."""
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_bytes(path: Path) -> Iterator[bytes]:
    """Stream a file, or standard input, in chunks. Gzip is known by its content, and unzipped."""
    with reporting_read_errors(file_name(path)), ExitStack() as stack:
        stream = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        chunk = stream.read(_CHUNK_BYTES)
        source: io.BufferedIOBase | BinaryIO = stream
        if chunk.startswith(_GZIP):
            source = stack.enter_context(gzip.GzipFile(fileobj=_Rewound(chunk, stream)))
            chunk = source.read(_CHUNK_BYTES)
        while chunk:
            yield chunk
            chunk = source.read(_CHUNK_BYTES)


def check_encoding(encoding: str | None) -> None:
    try:
        b" ".decode("utf-8" if encoding is None else encoding, errors="ignore")
    except (LookupError, TypeError, ValueError):
        raise ManyheadsError(
            f"--encoding {encoding!r} is not a text encoding; give one such as utf-8, cp1250 or shift_jis"
        ) from None


def decode(
    chunks: Iterator[bytes], name: str, encoding: str | None = None, notes: list[str] | None = None
) -> Iterator[str]:
    """Chunks of bytes to chunks of text, with no byte-order mark and every line ending as `\\n`.

    The encoding is detected unless it is given.
    """
    check_encoding(encoding)
    start = next(chunks, b"")
    for signature, kind in _NOT_TEXT.items():
        if re.match(signature, start):
            raise ManyheadsError(f"{name} is {kind}; {_GIVE_TEXT}")
    chunks = chain([start], chunks)
    texts = codecs.iterdecode(chunks, encoding) if encoding else _decode_detected(chunks, name, notes)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        for decoded in texts:
            # Files that were joined with `cat` have a byte-order mark at each seam.
            text = newlines.decode(decoded).replace("\ufeff", "")
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise ManyheadsError(
                    f"{name} holds binary data at line {line} (a NUL character); remove it, or {_GIVE_TEXT}"
                )
            line += text.count("\n")
            yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        raise ManyheadsError(
            f"{name} line {line} cannot be decoded ({error}); save it as UTF-8, or name its encoding with --encoding"
        ) from None
    yield newlines.decode("", final=True)


def _decode_detected(chunks: Iterator[bytes], name: str, notes: list[str] | None) -> Iterator[str]:
    for chunk in chunks:
        # ASCII says nothing of the encoding, so detection waits for the first chunk that holds more.
        if chunk.isascii() and b"\0" not in chunk:
            yield chunk.decode("ascii")
            continue
        sample = b"".join([chunk, *islice(chunks, 3)])
        encoding = _detect_encoding(sample, name)
        if not encoding.startswith("utf"):
            add_note(
                notes, f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, give --encoding."
            )
        yield from codecs.iterdecode(chain([sample], chunks), encoding)


def _detect_encoding(sample: bytes, name: str) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False, no_match_encoding=None)
    if found["encoding"] is None:
        raise ManyheadsError(
            f"{name} holds binary data, or text in an unknown encoding; {_GIVE_TEXT}, or its --encoding"
        )
    return found["encoding"]


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Each line ends in `\\n`, but the last may not."""
    unfinished: list[str] = []
    size = 0
    number = 1
    for chunk in chunks:
        first, *rest = chunk.split("\n")
        unfinished.append(first)
        size += len(first.encode())
        check_record_size(size, f"{name} line {number}")
        if rest:
            yield "".join([*unfinished, "\n"])
            unfinished = [rest.pop()]
            size = len(unfinished[0].encode())
            number += 1 + len(rest)
            yield from (line + "\n" for line in rest)
    if size:
        yield "".join(unfinished)


def check_record_size(size: int, where: str) -> None:
    if size > RECORD_LIMIT:
        raise ManyheadsError(
            f"{where} is longer than {RECORD_LIMIT >> 20} MiB, the limit for one line or record; "
            "split it into shorter lines, or into JSON Lines with one record a line"
        )


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: BinaryIO) -> None:
        self._start = io.BytesIO(start)
        self._rest = rest

    def read(self, size: int = -1) -> bytes:
        return self._start.read(size) or self._rest.read(size)


@contextmanager
def reporting_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ManyheadsError(f"{name} does not exist; check the path") from None
    except IsADirectoryError:
        raise ManyheadsError(f"{name} is a folder; name a file in it") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ManyheadsError(f"{name} is a damaged or unfinished gzip file; fetch it again") from error
    except OSError as error:
        raise ManyheadsError(
            f"cannot read {name}: {error.strerror}; check the path and its rights"
        ) from error
