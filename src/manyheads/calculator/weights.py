"""The bytes that all of a model's weights take, in each of the forms in which they are commonly served."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from manyheads.calculator.costs import BLOCK, BLOCK_TYPES
from manyheads.errors import ManyheadsError

WEIGHT_TYPES = ("bf16", "fp8", "q8_0", "q4_k_m", "int4")
Shapes = Mapping[str, tuple[int, ...]]  # of each tensor, by transformers' or llama.cpp's name for it

# Quantisers leave these in 16 bits: the parts for images and sound, and the routers of experts.
_LEFT_ALONE = re.compile(r"vision|visual|audio|projector|router|\.gate\.weight|ffn_gate_inp")
_UNEMBEDDING = re.compile(r"lm_head|embed_out|^output\.")
_EMBEDDING = re.compile(r"embed|embd|\bw[tp]e\.|^shared\.")
_VALUES_OR_MLP_OUTPUT = re.compile(r"v_proj|attn_v\.|down_proj|ffn_down|\.w2\b")
_LAYER = re.compile(r"\.(\d+)\.")
_INT4_BITS = 4 + (16 + 4) / 128  # AWQ and GPTQ keep a scale and a zero for each 128 numbers
_MXFP4_BITS = 4 + 8 / 32
_K_BLOCK = 256


@dataclass(frozen=True)
class Weights:
    bytes: int
    type: str  # one of WEIGHT_TYPES, or "gguf" or "quantised" for a file that is served as it is
    converted: bool  # the model is not stored in this form
    counted_from: str


def parse_weights(weights: object) -> str:
    name = str(weights).strip().lower()
    name = "bf16" if name in ("fp16", "f16", "float16", "bfloat16") else name
    if name not in WEIGHT_TYPES:
        raise ManyheadsError(f"--weights takes one of {', '.join(WEIGHT_TYPES)}, not {weights!r}")
    return name


def weight_bytes(shapes: Shapes, kind: str) -> int:
    """`shapes` holds tied tensors once. `kind` is one of WEIGHT_TYPES, or mxfp4."""
    depth = 1 + max((_layer(name) for name in shapes if not _LEFT_ALONE.search(name)), default=0)
    tied = not any(map(_UNEMBEDDING.search, shapes))
    return round(
        sum(prod(shape) * _bits(name, shape, kind, depth, tied) for name, shape in shapes.items()) / 8
    )


def _bits(name: str, shape: tuple[int, ...], kind: str, depth: int, tied: bool) -> float:
    for_llama_cpp = kind in ("q8_0", "q4_k_m")
    if len(shape) < 2 or name.endswith("bias"):
        return 32 if for_llama_cpp else 16
    if kind == "bf16" or _LEFT_ALONE.search(name):
        return 16
    if not for_llama_cpp:
        if _EMBEDDING.search(name) or _UNEMBEDDING.search(name):
            return 16
        return {"fp8": 8, "int4": _INT4_BITS, "mxfp4": _MXFP4_BITS if "experts" in name else 16}[kind]
    if shape[-1] % BLOCK:
        return 16
    if kind == "q8_0":
        return BLOCK_TYPES["q8_0"]

    # q4_k_m is Q4_K, with Q6_K for the unembedding, and for two matrices in about half of the layers.
    layer = _layer(name)
    favoured = layer < depth // 8 or layer >= 7 * depth // 8 or (layer - depth // 8) % 3 == 2
    unembeds = _UNEMBEDDING.search(name) or (tied and _EMBEDDING.search(name))
    finer = unembeds or (favoured and _VALUES_OR_MLP_OUTPUT.search(name))
    if shape[-1] % _K_BLOCK:  # Rows that those blocks do not fill take Q8_0 and Q5_0 instead.
        return BLOCK_TYPES["q8_0"] if finer else 5.5
    return 6.5625 if finer else 4.5


def _layer(name: str) -> int:
    number = _LAYER.search(name)
    return int(number[1]) if number else 0
