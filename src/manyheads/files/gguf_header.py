"""The keys and values at the start of a GGUF file. Its tensors' numbers are not read, and need not be there."""

import os
import struct
from math import prod
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.text.decoding import reporting_read_errors

_MAGIC = b"GGUF"
# No list of layers is longer. A vocabulary is, and the package takes seconds to parse one.
_LONGEST_LIST = 10_000
_Tensor = tuple[str, tuple[int, ...], int]  # its name, its shape in torch's order, and its bytes


def is_gguf(source: str | os.PathLike[str]) -> bool:
    path = os.path.expanduser(source)  # noqa: PTH111 - pathlib raises on an unknown ~user
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    with reporting_read_errors(path), Path(path).open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC or path.lower().endswith(".gguf")


def read_gguf_header(source: str | os.PathLike[str]) -> dict[str, Any]:
    return _read(source, with_tensors=False)[0]


def read_gguf_tensors(source: str | os.PathLike[str]) -> list[_Tensor]:
    return _read(source, with_tensors=True)[1]


def _read(source: str | os.PathLike[str], *, with_tensors: bool) -> tuple[dict[str, Any], list[_Tensor]]:
    import gguf

    tensors: list[_Tensor] = []

    class HeaderReader(gguf.GGUFReader):
        """The package's reader, without the vocabulary and the tensors."""

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type == gguf.GGUFValueType.ARRAY:
                order = "<" if self.endianess == gguf.GGUFEndian.LITTLE else ">"
                item_type, length = struct.unpack_from(f"{order}IQ", self.data.data, orig_offs)
                if length > _LONGEST_LIST:
                    start = orig_offs + struct.calcsize("<IQ")
                    if item_type == gguf.GGUFValueType.STRING:
                        end = _skip_strings(self.data.data, start, length, order)
                    else:
                        end = start + length * self.gguf_scalar_to_np[item_type]().itemsize
                    return end - orig_offs, [], [], []
            return super()._get_field_parts(orig_offs, raw_type)

        def _build_tensor_info(self, offs: int, count: int) -> Any:
            for field in super()._build_tensor_info(offs, count)[1] if with_tensors else ():
                shape = tuple(reversed(field.parts[3].tolist()))
                block, block_bytes = gguf.GGML_QUANT_SIZES[field.parts[4].item()]
                tensors.append((field.name, shape, prod(shape) // block * block_bytes))
            return offs, []

    try:
        reader = HeaderReader(Path(source).expanduser())
        keys = {
            key: field.contents() for key, field in reader.fields.items() if not key.startswith("tokenizer.")
        }
        return keys, tensors
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
        raise ManyheadsError(
            f"{os.fspath(source)} has a damaged or unfinished GGUF header ({error}); download it again"
        ) from error


def _skip_strings(data: memoryview, offset: int, count: int, order: str) -> int:
    """Each string is its length, and then that many bytes."""
    length = struct.Struct(f"{order}Q")
    for _ in range(count):
        offset += length.size + length.unpack_from(data, offset)[0]
    return offset
