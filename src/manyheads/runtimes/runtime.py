"""The questions that every runtime answers. None of them needs torch or a loaded model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.plan import Plan
from manyheads.runtimes.shapes import ShapeRules

Config = Mapping[str, Any]  # the fields of a config.json


@dataclass(frozen=True)
class CacheType:
    """A form in which a runtime can keep any model's keys and values."""

    name: str
    number_bytes: float  # with a number's share of the scales
    flags: tuple[str, ...] = ()  # that ask the server for it
    block: int = 1  # d_head must be a multiple of this


@dataclass(frozen=True)
class ExportFormat:
    name: str  # after --to
    precisions: tuple[str, ...]  # the first is the default
    writer: str  # the module whose `export(hooked, target)` writes it and checks it
    compared: str  # what that check compares with the model's own
    dtype: str  # in which the writer wants the model
    reads: tuple[str, ...] = ("text",)  # the inputs of the models that it takes
    suffix: str | None = None  # of its one file; without a suffix it is a folder
    libraries: tuple[str, ...] = ()  # those of the optional extra that has this format's name


class Runtime(ABC):
    name: str  # after --for
    title: str  # in a sentence
    cache_types: tuple[CacheType, ...] = ()  # the first is its default
    weight_types: tuple[str, ...] = ()  # the forms of weights that it serves, as `calc` names them
    made_weight_types: tuple[str, ...] = ()  # those that `serve_command` makes from a checkpoint in 16 bits
    slides_every_layer: bool = (
        True  # whether it frees old tokens in a model whose layers all have a sliding window
    )
    export_format: ExportFormat | None = None  # None if it reads a checkpoint as it is
    shaped_families: tuple[str, ...] = ()  # those for which `shape_rules` has an answer

    @abstractmethod
    def refusal(self, plan: Plan, config: Config) -> str | None:
        """Why it cannot run a model with this plan, in words that follow the model's name. None if it can."""

    def cache_types_for(self, config: Config) -> tuple[CacheType, ...]:
        """Those of `cache_types` in which it can serve this model."""
        return self.cache_types

    def shape_rules(self, config: Config) -> ShapeRules:
        """What `--for` keeps to, for a model of one of the `shaped_families`."""
        raise ManyheadsError(f"{self.title} runs any number of heads in any layer; leave out --for")

    def serve_command(
        self, model: str, context: int, users: int, cache: CacheType, weights: str | None = None
    ) -> str | None:
        """A shell line that serves `users` sequences of `context` tokens at once. None if it has no server."""
        return None
