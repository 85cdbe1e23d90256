"""Something for each batch of the calibration, as far as this process holds rows of that batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Split(Generic[Item]):
    fitting: list[Item | None]  # as long in every process, since they take each step together
    checking: list[Item]

    def map(self, change: Callable[[Item], Other]) -> "Split[Other]":
        fitting = [None if item is None else change(item) for item in self.fitting]
        return Split(fitting, [change(item) for item in self.checking])

    def beside(self, other: "Split[Other]") -> "Split[tuple[Item, Other]]":
        pairs = zip(self.fitting, other.fitting, strict=True)
        fitting = [None if mine is None or theirs is None else (mine, theirs) for mine, theirs in pairs]
        return Split(fitting, list(zip(self.checking, other.checking, strict=True)))

    @property
    def held(self) -> list[Item]:
        return [item for item in self.fitting if item is not None]
