"""What attention layers cost: parameters, FLOPs and cache. Whole numbers throughout."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil

from manyheads.calculator.layers import LONGEST_CONTEXT, AttentionLayer
from manyheads.errors import ManyheadsError

_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4, "int4": 4}
# llama.cpp's types have a scale of 16 bits for each block of numbers.
BLOCK = 32
BLOCK_TYPES = {"q8_0": 8 + 16 / BLOCK, "q4_0": 4 + 16 / BLOCK}
_DTYPE_SYNONYMS = {
    "auto": "bf16",
    "f16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float16": "fp16",
    "float8": "fp8",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
    "8bit": "int8",
    "4bit": "int4",
    "nf4": "fp4",
}


def parse_dtype(dtype: object) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.").replace("-", "")
    name = _DTYPE_SYNONYMS.get(name, name)
    if name not in _BITS | BLOCK_TYPES:
        raise ManyheadsError(f"dtype takes one of {', '.join(_BITS | BLOCK_TYPES)}, not {dtype!r}")
    return name


@dataclass(frozen=True)
class Workload:
    context: int
    batch: int = 1
    dtype: str = "bf16"
    # The tokens that cross-attention reads.
    source_context: int = 0

    @property
    def number_bytes(self) -> Fraction:
        return Fraction((_BITS | BLOCK_TYPES)[self.dtype]) / 8

    def bytes_of(self, values: int) -> int:
        return ceil(values * self.number_bytes)


def count_alike(layers: Iterable[AttentionLayer]) -> Counter[AttentionLayer]:
    """How many layers have each shape, so that sums over thousands of layers stay short."""
    return Counter(replace(layer, index=0) for layer in layers)


@dataclass(frozen=True)
class Costs:
    layers: Counter[AttentionLayer]
    workload: Workload
    # What layers without attention keep for one sequence.
    state_bytes: int = 0

    @property
    def parameters(self) -> int:
        return sum(n * layer.parameters for layer, n in self.layers.items() if not layer.reuses_weights)

    @property
    def flops_per_token(self) -> int:
        """For the last token of the context. An encoder that feeds a decoder has run before that."""
        workload = self.workload
        return sum(
            n * layer.flops(workload.source_context if layer.cross else workload.context)
            for layer, n in self.layers.items()
            if layer.stack != "enc"
        )

    def sequence_bytes(self, context: int, *, cross: bool = False) -> int:
        """The cache of one sequence: that of self-attention, or that of cross-attention."""
        size = self.workload.number_bytes
        return sum(
            n * layer.cache_bytes(context, size) for layer, n in self.layers.items() if layer.cross == cross
        )

    @property
    def cache_bytes(self) -> int:
        return self.workload.batch * self.sequence_bytes(self.workload.context)

    @property
    def whole_token_bytes(self) -> int:
        """Self-attention's cache for one token that every KV head keeps exactly."""
        own = (
            n * self.workload.bytes_of(layer.cached_values)
            for layer, n in self.layers.items()
            if not layer.cross
        )
        return sum(own)

    @property
    def bytes_per_token(self) -> int:
        """Where KV heads have windows of their own, this is the mean over the context, as in the model's card."""
        if any(layer.plan for layer in self.layers):
            return round(self.sequence_bytes(self.workload.context) / self.workload.context)
        return self.whole_token_bytes

    @property
    def bytes_per_token_past_window(self) -> int:
        return self.sequence_bytes(LONGEST_CONTEXT + 1) - self.sequence_bytes(LONGEST_CONTEXT)

    @property
    def uncapped_cache_bytes(self) -> int:
        return self.workload.batch * self.workload.context * self.whole_token_bytes

    @property
    def cross_bytes_per_token(self) -> int:
        return self.sequence_bytes(1, cross=True)

    @property
    def cross_cache_bytes(self) -> int:
        return self.workload.batch * self.workload.source_context * self.cross_bytes_per_token

    @property
    def held_bytes(self) -> int:
        """All that the batch holds: both caches, and the fixed state."""
        return self.cache_bytes + self.cross_cache_bytes + self.workload.batch * self.state_bytes

    @property
    def crossover_context(self) -> int | None:
        """The shortest context whose cache is as large as the weights in the same dtype. None if never."""
        weights = self.workload.bytes_of(self.parameters)
        below = self._longest_context(max(weights - 1, 0) // self.workload.batch)
        return None if below is None else below + 1

    def max_context(self, memory: int) -> int | None:
        """The longest context whose cache and state, for the whole batch, fit in `memory`. None if any does."""
        spare = memory - (self.held_bytes - self.cache_bytes)
        return self._longest_context(spare // self.workload.batch) if spare >= 0 else 0

    def max_batch(self, memory: int) -> int | None:
        return memory // (self.held_bytes // self.workload.batch) if self.held_bytes else None

    def _longest_context(self, budget: int) -> int | None:
        spare = budget - self.sequence_bytes(LONGEST_CONTEXT)
        if spare < 0:
            return bisect_right(range(1, LONGEST_CONTEXT), budget, key=self.sequence_bytes)
        rate = self.bytes_per_token_past_window
        return LONGEST_CONTEXT + spare // rate if rate else None
