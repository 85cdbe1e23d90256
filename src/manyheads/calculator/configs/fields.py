"""Reading a config's fields, so that whatever is missing or malformed is refused by name."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from manyheads.calculator.widths import MAX_WIDTH
from manyheads.errors import ManyheadsError

MAX_LAYERS = 10_000
_LONGEST_QUOTE = 60
BY_NUMBERS = "give the numbers instead (--d-model, --heads, --kv-heads, --layers)"

# Older families' words for Llama's fields.
_SYNONYMS = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim", "model_dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "num_transformer_layers"),
}


@dataclass(frozen=True)
class Fields:
    values: Mapping[str, Any]
    # Where these fields lie in the file, such as "text_config.".
    prefix: str = ""
    # Every field that was asked for, with its prefix. Copies and sections add to the same set.
    read: set[str] = field(default_factory=set, compare=False)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str) -> Any:
        self.read.add(f"{self.prefix}{name}")
        return self.values.get(name)

    def updated(self, values: Mapping[str, Any]) -> "Fields":
        return replace(self, values={**self.values, **values})

    def section(self, name: str) -> "Fields":
        if not isinstance(self.get(name), Mapping):
            raise self.malformed(name, "an object")
        return Fields(self.values[name], f"{self.prefix}{name}.", self.read)

    def sections(self, name: str, length: int) -> list["Fields"]:
        """A list of objects, such as one for each layer."""
        items = Fields(
            {str(index): item for index, item in enumerate(self._list(name, length))},
            f"{self.prefix}{name}.",
            self.read,
        )
        return [items.section(index) for index in items.values]

    def count(self, name: str, *synonyms: str, least: int = 1) -> int:
        """A whole number, under its own name or a synonym."""
        names = (name, *synonyms, *_SYNONYMS.get(name, ()))
        given = [key for key in names if self.get(key) is not None] or [name]
        first, *others = (self._whole(key, self.get(key), least) for key in given)
        if any(other != first for other in others):
            clash = " and ".join(f"{self.prefix}{key} ({self.values[key]})" for key in given)
            raise ManyheadsError(f"the config's {clash} disagree; keep the right one")
        return first

    def optional_count(self, name: str, *, least: int = 1) -> int | None:
        return None if self.get(name) is None else self.count(name, least=least)

    def layer_count(self, name: str = "num_hidden_layers", *synonyms: str) -> int:
        return self.within_layer_limit(name, self.count(name, *synonyms))

    def within_layer_limit(self, name: str, layers: int) -> int:
        if layers > MAX_LAYERS:
            raise ManyheadsError(
                f"the config's {self.prefix}{name} gives {layers:,} layers, and the limit is {MAX_LAYERS:,}; "
                "calculate for fewer and multiply"
            )
        return layers

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name) if name in self else default
        if value is not None and not isinstance(value, bool):
            raise self.malformed(name, "true or false")
        return bool(value)

    def counts(self, name: str, length: int | None = None, *, least: int = 1) -> list[int]:
        return [self._whole(name, item, least) for item in self._list(name, length)]

    def optional_counts(self, name: str, length: int, *, least: int = 1) -> list[int | None]:
        return [None if item is None else self._whole(name, item, least) for item in self._list(name, length)]

    def words(self, name: str, length: int | None = None) -> list[str]:
        items = self._list(name, length)
        if not all(isinstance(item, str) for item in items):
            raise self.malformed(name, "a list of strings")
        return items

    def missing(self, name: str) -> ManyheadsError:
        others = f" (or {', '.join(_SYNONYMS[name][:3])})" if name in _SYNONYMS else ""
        return ManyheadsError(f"the config lacks {self.prefix}{name}{others}; add it, or {BY_NUMBERS}")

    def malformed(self, name: str, wanted: str) -> ManyheadsError:
        if self.get(name) is None:
            return self.missing(name)
        return ManyheadsError(f"the config's {self._quoted(name)}, which must be {wanted}; correct it")

    def unreadable(self, name: str, reason: str = "a design that calc does not cover") -> ManyheadsError:
        return ManyheadsError(f"the config's {self._quoted(name)}, {reason}; {BY_NUMBERS}")

    def _quoted(self, name: str) -> str:
        value = self.get(name)
        shown = "an object" if isinstance(value, Mapping) else reprlib.repr(value)
        if len(shown) > _LONGEST_QUOTE:
            shown = shown[:_LONGEST_QUOTE] + "..."
        return f"{self.prefix}{name} is {shown}"

    def _list(self, name: str, length: int | None) -> list[Any]:
        value = self.get(name)
        if not isinstance(value, list | tuple) or length not in (None, len(value)):
            raise self.malformed(name, "a list" if length is None else f"a list of {length} entries")
        return list(value)

    def _whole(self, name: str, value: object, least: int) -> int:
        # Some tools write every JSON number as a float.
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= MAX_WIDTH:
            kind = (
                "whole numbers"
                if isinstance(self.get(name), list) and value is not self.get(name)
                else "a whole number"
            )
            raise self.malformed(name, f"{kind} from {least} to {MAX_WIDTH:,}")
        return value
