"""Whether a model and its users' caches fit on a device, and the ways of serving it that would."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath

from manyheads.calculator.costs import Costs, count_alike
from manyheads.calculator.weights import Weights
from manyheads.models.families import family_named
from manyheads.plan import Plan, read_record
from manyheads.runtimes.registry import RUNTIMES
from manyheads.runtimes.runtime import CacheType, Config, Runtime

# The shares of the cache, in percent, between which `window` is worth its time and has been measured.
_LEAST_SHARE, _MOST_SHARE = 12.5, 50
_SHORTEST_WINDOWED = (
    1024  # in a shorter context, the tokens that every head keeps exactly are too large a share
)
_CONTEXT_STEP = 256


@dataclass(frozen=True)
class Option:
    name: str
    cache_bytes: int  # all that the batch holds
    fits: bool
    command: str | None


@dataclass(frozen=True)
class _Server:
    runtime: Runtime
    model: str
    weights: str | None  # the form that its command must give them, if they do not have it


@dataclass(frozen=True)
class Serving:
    model: str  # as a command would name it
    config: Config | None  # a GGUF file has none
    costs: Costs
    weights: Weights
    memory: int
    max_context: int | None  # the model's own

    @property
    def room(self) -> int:
        return self.memory - self.weights.bytes

    @property
    def fits(self) -> bool:
        return self.costs.held_bytes <= self.room

    def options(self) -> list[Option]:
        """Each server's caches, and `window`. If what was asked for does not fit, then also less of it."""
        widths = {width for layer in self.costs.layers for width in (layer.d_head, layer.d_value)}
        ways = [
            (server, cache)
            for server in self._servers()
            for cache in server.runtime.cache_types_for(self.config or {})
            if all(width % cache.block == 0 for width in widths)
        ]
        options = [self._served(self._costs_in(*way), way) for way in ways]
        options = options or [self._served(self.costs, None)]
        options += self._window()
        if not self.fits:
            asked = (way for way in ways if way[1].number_bytes == self.costs.workload.number_bytes)
            options += self._less(next(asked, ways[0] if ways else None))
        return options

    def notes(self) -> list[str]:
        return [
            f"{server.model} stands for a copy of the model in that form, which you must download or make."
            for server in self._servers()
            if server.model != self.model
        ]

    @property
    def _stem(self) -> str:
        return PurePath(self.model).name.removesuffix(".gguf") or "model"

    @property
    def _is_windowed(self) -> bool:
        return any(layer.plan for layer in self.costs.layers)

    @property
    def _decodes(self) -> bool:
        return all(layer.keeps_cache and not layer.stack for layer in self.costs.layers)

    def _servers(self) -> list[_Server]:
        """Those that read a checkpoint as it is come first."""
        record = read_record(self.config or {})
        plan = Plan.from_record(record) if record else Plan(())
        servers = []
        for runtime in sorted(RUNTIMES.values(), key=lambda runtime: runtime.export_format is not None):
            if self.weights.type not in runtime.weight_types or not self._decodes:
                continue
            refused = self.config is not None and runtime.refusal(plan, self.config)
            # An export pads a shape that the runtime does not load, and its cache is then larger.
            if record and (
                refused or (runtime.export_format and not runtime.shape_rules(self.config or {}).loads(plan))
            ):
                continue
            quantised = self.config is None or "quantization_config" in self.config
            can_convert = not quantised and self.weights.type in runtime.made_weight_types
            if refused or (self.weights.converted and not can_convert):
                suffix = runtime.export_format.suffix if runtime.export_format else ""
                servers.append(_Server(runtime, f"{self._stem}-{self.weights.type}{suffix}", None))
            else:
                servers.append(
                    _Server(runtime, self.model, self.weights.type if self.weights.converted else None)
                )
        return servers

    def _costs_in(self, server: _Server, cache: CacheType) -> Costs:
        layers = self.costs.layers
        if not server.runtime.slides_every_layer and all(layer.window for layer in layers):
            layers = count_alike(replace(layer, window=None) for layer in layers.elements())
        dtype = "bf16" if cache.number_bytes == 2 else cache.name
        return replace(self.costs, layers=layers, workload=replace(self.costs.workload, dtype=dtype))

    def _served(self, costs: Costs, way: tuple[_Server, CacheType] | None, change: str = "") -> Option:
        name, command = "as it is", None
        if way:
            server, cache = way
            name = f"{server.runtime.title}, {'16-bit' if cache.number_bytes == 2 else cache.name} cache"
            load = costs.workload
            command = server.runtime.serve_command(
                server.model, load.context, load.batch, cache, server.weights
            )
        return Option(name + change, costs.held_bytes, costs.held_bytes <= self.room, command)

    def _less(self, way: tuple[_Server, CacheType] | None) -> Iterator[Option]:
        costs = self._costs_in(*way) if way else self.costs
        load = costs.workload
        users = costs.max_batch(max(0, self.room)) or 0
        if 0 < users < load.batch:
            yield self._served(
                replace(costs, workload=replace(load, batch=users)), way, f", fewer users: {users:,}"
            )
        context = (costs.max_context(self.room) or 0) // _CONTEXT_STEP * _CONTEXT_STEP
        if 0 < context < load.context:
            shorter = replace(costs, workload=replace(load, context=context))
            yield self._served(shorter, way, f", shorter context: {context:,}")

    def _window(self) -> Iterator[Option]:
        """At the largest share that fits. Its result runs in no GGUF file, and it cannot edit quantised weights."""
        config, load = self.config or {}, self.costs.workload
        text_type = (config.get("text_config") or {}).get("model_type")
        is_listed = family_named(str(config.get("model_type")), text_type) is not None
        editable = (
            is_listed and self._decodes and not self._is_windowed and "quantization_config" not in config
        )
        runs = self.weights.type not in RUNTIMES["llama.cpp"].made_weight_types
        suits_context = _SHORTEST_WINDOWED <= load.context <= (self.max_context or load.context)
        if not (editable and runs and suits_context):
            return
        whole = replace(self.costs, workload=replace(load, dtype="bf16"))
        state = whole.held_bytes - whole.cache_bytes
        share = max(_LEAST_SHARE, min(_MOST_SHARE, 100 * (self.room - state) // whole.cache_bytes))
        size = state + int(whole.cache_bytes * share / 100)
        flags = ["--cache", f"{share:g}%", "--context", str(load.context), "-o", f"{self._stem}-windowed"]
        command = shlex.join(["manyheads", "window", self.model, *flags])
        yield Option(f"window, {share:g}% of the cache", size, size <= self.room, command)
