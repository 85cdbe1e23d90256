"""Users' files as text: gzipped or not, in any common encoding, with any line endings."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from manyheads.errors import ManyheadsError
from manyheads.files.charsets import Decoder, UndecodableError

STANDARD_INPUT = Path("-")
RECORD_LIMIT = 64 * 1024**2
_PIECE = 64 * 1024

_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    rb"%PDF-": "a PDF",
    rb"\{\\rtf": "an RTF document",
    rb"PK\x03\x04": "a zip archive or an office document",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected office document",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed with something other than gzip",
    rb"version https://git-lfs\.": "a Git LFS pointer to a file that was not downloaded",
}
_CONTROLS = re.compile(r"[\x01-\x08\x0e-\x19]")


def file_name(path: Path) -> str:
    """What messages call this file."""
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_text(path: Path, *, limit: int) -> str:
    """The whole of a small file, which may hold `limit` bytes once unzipped. Line endings become `\\n`."""

    def capped(pieces: Iterable[bytes]) -> Iterator[bytes]:
        size = 0
        for piece in pieces:
            size += len(piece)
            if size > limit:
                amount = f"{limit >> 20} MiB" if limit % 2**20 == 0 else f"{limit:,} bytes"
                raise ManyheadsError(
                    f"{file_name(path)} is larger than the limit of {amount}; check that it is the right file"
                )
            yield piece

    return "".join(decode(capped(read_bytes(path)), file_name(path)))


def read_lines(path: Path) -> Iterator[str]:
    """Stream a file's lines. Each ends in `\\n`, but the last may not."""
    name = file_name(path)
    return split_lines(decode(read_bytes(path), name), name)


def read_bytes(path: Path) -> Iterator[bytes]:
    """Stream a file, or standard input, in pieces. Gzip is known by its content, and unzipped."""
    with reporting_read_errors(file_name(path)), ExitStack() as stack:
        stream = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        piece = stream.read(_PIECE)
        source: io.BufferedIOBase | BinaryIO = stream
        if piece.startswith(_GZIP):
            source = stack.enter_context(gzip.GzipFile(fileobj=_Rewound(piece, stream)))
            piece = source.read(_PIECE)
        while piece:
            yield piece
            piece = source.read(_PIECE)


def decode(pieces: Iterator[bytes], name: str) -> Iterator[str]:
    """Pieces of bytes to pieces of text, with no byte-order mark and every line ending as `\\n`."""
    start = next(pieces, b"")
    for signature, kind in _NOT_TEXT.items():
        if re.match(signature, start):
            raise ManyheadsError(f"{name} is {kind}; give plain text, CSV, JSON Lines, xlsx or Parquet")
    decoder = Decoder(start)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for piece in chain([start] if start else [], pieces, [b""]):
        try:
            text = newlines.decode(decoder.decode(piece), final=not piece)
        except UndecodableError as error:
            if b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff")):
                raise _binary(name, line) from None
            raise ManyheadsError(f"{name} line {line + error.lines} {error}; save it as UTF-8") from None
        if "\0" in text:
            raise _binary(name, line + text.count("\n", 0, text.index("\0")))
        if piece is start and len(_CONTROLS.findall(text)) > 1 + len(text) // 20:
            raise _binary(name, line)
        line += text.count("\n")
        # Files that were joined with `cat` have a mark at each seam.
        if text := text.replace("\ufeff", ""):
            yield text


def split_lines(pieces: Iterable[str], name: str) -> Iterator[str]:
    unfinished: list[str] = []
    size, number = 0, 1
    for piece in pieces:
        first, *rest = piece.split("\n")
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


def _binary(name: str, line: int) -> ManyheadsError:
    return ManyheadsError(
        f"{name} holds binary data at line {line}; give plain text, CSV, JSON Lines, xlsx or Parquet"
    )


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, rest: BinaryIO) -> None:
        self._start, self._rest = io.BytesIO(start), rest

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
