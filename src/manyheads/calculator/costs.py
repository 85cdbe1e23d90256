"""What attention layers cost: parameters, FLOPs and cache. Whole numbers throughout."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from manyheads.calculator.layers import AttentionLayer
from manyheads.errors import ManyheadsError

_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4, "int4": 4}
_DTYPE_SYNONYMS = {
    "auto": "bf16",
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
    if name not in _BITS:
        raise ManyheadsError(f"dtype takes one of {', '.join(_BITS)}, not {dtype!r}")
    return name


@dataclass(frozen=True)
class Workload:
    context: int
    batch: int = 1
    dtype: str = "bf16"
    # The tokens that cross-attention reads.
    source_context: int = 0

    def bytes_of(self, values: int) -> int:
        return -(-values * _BITS[self.dtype] // 8)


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

    @property
    def bytes_per_token(self) -> int:
        """Self-attention's cache for one token of one sequence, before any window is full."""
        return sum(self._rates().values())

    @property
    def bytes_per_token_past_window(self) -> int:
        return self._rates()[None]

    @property
    def windowed_cap_bytes(self) -> int | None:
        """The most that the windowed layers and heads ever hold for one sequence."""
        return sum(window * rate for window, rate in self._rates().items() if window) or None

    @property
    def cache_bytes(self) -> int:
        workload = self.workload
        held = (
            rate * min(workload.context, window or workload.context) for window, rate in self._rates().items()
        )
        return workload.batch * sum(held)

    @property
    def uncapped_cache_bytes(self) -> int:
        return self.workload.batch * self.workload.context * self.bytes_per_token

    @property
    def cross_bytes_per_token(self) -> int:
        return sum(self._rates(cross=True).values())

    @property
    def cross_cache_bytes(self) -> int:
        return self.workload.batch * self.workload.source_context * self.cross_bytes_per_token

    @property
    def crossover_context(self) -> int | None:
        """The shortest context whose cache is as large as the weights in the same dtype. None if never."""
        weights = self.workload.bytes_of(self.parameters)
        below = self._longest_context(max(weights - 1, 0) // self.workload.batch)
        return None if below is None else below + 1

    def max_context(self, memory: int) -> int | None:
        """The longest context whose cache and state, for the whole batch, fit in `memory`. None if any does."""
        spare = memory - self.cross_cache_bytes - self.workload.batch * self.state_bytes
        return self._longest_context(spare // self.workload.batch) if spare >= 0 else 0

    def max_batch(self, memory: int) -> int | None:
        sequence = (self.cache_bytes + self.cross_cache_bytes) // self.workload.batch + self.state_bytes
        return memory // sequence if sequence else None

    def _rates(self, *, cross: bool = False) -> Counter[int | None]:
        """Bytes cached per token, by the window at which they stop."""
        rates: Counter[int | None] = Counter()
        for layer, n in self.layers.items():
            if layer.cross == cross:
                for values, window in layer.cache_parts():
                    rates[window] += n * self.workload.bytes_of(values)
        return rates

    def _longest_context(self, budget: int) -> int | None:
        rates = self._rates()
        rate = sum(rates.values())
        for window in sorted(filter(None, rates)):
            if budget < rate * window:
                break
            budget -= rates[window] * window
            rate -= rates[window]
        return budget // rate if rate else None
