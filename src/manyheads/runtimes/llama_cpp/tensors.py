"""A model's tensors under llama.cpp's names, converted and written a few rows at a time."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import gguf
import torch
from einops import rearrange
from gguf import MODEL_TENSOR, GGMLQuantizationType
from torch import Tensor

from manyheads.errors import ManyheadsError
from manyheads.models.model import HookedModel
from manyheads.runtimes.llama_cpp.architecture import Architecture
from manyheads.runtimes.llama_cpp.rope import frequency_divisors

_VALUES_AT_ONCE = 2**22
_LARGEST_HALF = torch.finfo(torch.float16).max
_ATTENTION = (
    MODEL_TENSOR.ATTN_NORM,
    MODEL_TENSOR.ATTN_Q,
    MODEL_TENSOR.ATTN_K,
    MODEL_TENSOR.ATTN_V,
    MODEL_TENSOR.ATTN_OUT,
)


@dataclass(eq=False)
class FileTensor:
    """`GGUFWriter` asks an array only for `nbytes` and `tofile`, so this stands in for one that is never whole."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    load: Callable[[], Tensor]
    checksum: int = 0  # of the bytes written

    @property
    def nbytes(self) -> int:
        return torch.Size(gguf.quant_shape_to_byte_shape(self.shape, self.type)).numel()

    def tofile(self, file: BinaryIO) -> None:
        rows = self.load().reshape(-1, self.shape[-1])
        for part in rows.split(max(1, _VALUES_AT_ONCE // rows.shape[1])):
            values = part.to("cpu", torch.float32)
            self._require_in_range(values)
            content = gguf.quantize(values.numpy(), self.type).tobytes()
            self.checksum = zlib.crc32(content, self.checksum)
            file.write(content)

    def _require_in_range(self, values: Tensor) -> None:
        largest = values.abs().max()
        if not largest.isfinite():
            raise ManyheadsError(f"the weights for {self.name} are not finite; check the checkpoint")
        if self.type == GGMLQuantizationType.F16 and largest > _LARGEST_HALF:
            raise ManyheadsError(f"the weights for {self.name} are too large for f16; use --precision f32")


def file_tensors(hooked: HookedModel, architecture: Architecture, precision: str) -> list[FileTensor]:
    tensors = []
    for name, weight, arrange in _sources(hooked, architecture):
        shape = tuple(arrange(weight.to("meta")).shape)
        tensors.append(FileTensor(name, shape, _stored_type(shape, precision), partial(arrange, weight)))
    return tensors


def precision_notes(tensors: Sequence[FileTensor], precision: str) -> list[str]:
    wider = sum(tensor.type == GGMLQuantizationType.F16 for tensor in tensors)
    if precision != "q8_0" or not wider:
        return []
    return [f"{wider} matrices are in f16, because q8_0 needs rows whose length is a multiple of 32."]


def _sources(
    hooked: HookedModel, architecture: Architecture
) -> Iterator[tuple[str, Tensor, Callable[[Tensor], Tensor]]]:
    """Each tensor's name in the file, the model's weight for it, and the function from the one to the other."""
    divisors = frequency_divisors(hooked.config_fields(), architecture.d_head)
    if divisors is not None:
        yield "rope_freqs.weight", divisors, _unchanged
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.name.upper()], len(architecture.layers))
    # A tied output matrix comes only once here, and llama.cpp then uses the embedding for both.
    for source_name, weight in hooked.model.named_parameters():
        found = names.get_type_and_name(source_name, try_suffixes=(".weight", ".bias"))
        if found is None:
            raise ManyheadsError(
                f"llama.cpp's {architecture.name} has no place for {source_name}; use --to onnx"
            )
        role, name = found
        if role not in _ATTENTION:
            yield name, weight.detach(), _unchanged
            continue
        slots = architecture.layers[int(name.split(".")[1])]
        if not slots.heads:
            continue
        if role == MODEL_TENSOR.ATTN_NORM or name.endswith("attn_output.bias"):
            yield name, weight.detach(), _unchanged
            continue
        heads = slots.kv_heads if role in (MODEL_TENSOR.ATTN_K, MODEL_TENSOR.ATTN_V) else slots.heads
        yield name, weight.detach(), partial(_arranged, role=role, slots=heads, architecture=architecture)


def _unchanged(weight: Tensor) -> Tensor:
    return weight


def _arranged(
    weight: Tensor, role: MODEL_TENSOR, slots: Sequence[int | None], architecture: Architecture
) -> Tensor:
    """A projection's weight or bias, with its heads in their slots and its rows in llama.cpp's order for RoPE."""
    d_head = architecture.d_head
    rows = weight.T if role == MODEL_TENSOR.ATTN_OUT else weight
    arranged = rows.new_zeros(len(slots), d_head, *rows.shape[1:])
    for slot, head in enumerate(slots):
        if head is not None:
            arranged[slot] = rows[head * d_head : (head + 1) * d_head]
    if architecture.rotates_neighbours and role in (MODEL_TENSOR.ATTN_Q, MODEL_TENSOR.ATTN_K):
        arranged = rearrange(arranged, "head (half pair) ... -> head (pair half) ...", half=2)
    arranged = arranged.flatten(0, 1)
    return arranged.T if role == MODEL_TENSOR.ATTN_OUT else arranged


def _stored_type(shape: tuple[int, ...], precision: str) -> GGMLQuantizationType:
    # llama.cpp adds and multiplies by vectors only in float32.
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[precision.upper()]
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return wanted if shape[-1] % block_size == 0 else GGMLQuantizationType.F16
