"""How many heads a request to prune comes to, checked before any work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from manyheads.edit.shapes import cheapest_picks, equal_shapes, uniform_shapes
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId, parse_heads, require_known
from manyheads.models.layers import Layer
from manyheads.plan import LayerPlan
from manyheads.runtimes.shapes import ShapeRules
from manyheads.units import parse_count, parse_share


@dataclass(frozen=True)
class Amount:
    """Exactly one of the four is set."""

    share: float | None
    keep: int | None
    heads: list[HeadId] | None
    max_drop: float | None
    uniform: bool

    @classmethod
    def parse(
        cls,
        remove: float | str | None,
        keep: int | str | None,
        remove_heads: str | Iterable[str] | None,
        max_drop: float | str | None,
        uniform: bool,
    ) -> "Amount":
        if sum(value is not None for value in (remove, keep, remove_heads, max_drop)) != 1:
            raise ManyheadsError("give exactly one of --remove, --keep, --remove-heads and --max-drop")
        heads = None if remove_heads is None else parse_heads(remove_heads)
        if heads == []:
            raise ManyheadsError("--remove-heads names no head; list ids such as L0H1,L3H2")
        if heads and uniform:
            raise ManyheadsError("--uniform chooses the heads itself, so it cannot go with --remove-heads")
        return cls(
            None if remove is None else parse_share(remove, "--remove"),
            None if keep is None else parse_count(keep, "--keep"),
            heads,
            None if max_drop is None else parse_share(max_drop, "--max-drop"),
            uniform,
        )

    def request(self) -> dict[str, object]:
        """As the user would write it in Python."""
        named = [str(head) for head in self.heads or []]
        given = {"remove": self.share, "keep": self.keep, "remove_heads": named, "max_drop": self.max_drop}
        return {name: value for name, value in given.items() if value} | {"uniform": self.uniform}

    def named(self, layers: Sequence[Layer]) -> tuple[list[HeadId], list[HeadId]]:
        """The named heads that are there, and those that an earlier edit removed."""
        ever = [
            HeadId(layer.stack, layer.index, number)
            for layer in layers
            for number in range(layer.original_count)
        ]
        require_known(self.heads or [], ever)
        present = {head for layer in layers for head in layer.heads}
        there = [head for head in self.heads or [] if head in present]
        if len(there) == len(present):
            raise ManyheadsError("--remove-heads names every head of the model; keep at least one")
        return there, [head for head in self.heads or [] if head not in present]

    def is_uniform(self, rules: ShapeRules | None) -> bool:
        return self.uniform or (rules is not None and rules.same_in_every_layer)

    def counts(self, layers: Sequence[LayerPlan], rules: ShapeRules | None) -> list[int]:
        """The numbers of heads that could go, in rising order: one, or for a budget all that are possible."""
        total = sum(len(layer.heads) for layer in layers)
        possible = list(range(1, total))
        condition = ""
        if self.is_uniform(rules):
            possible = sorted({total - heads * len(layers) for heads in uniform_shapes(layers, rules)} - {0})
            condition = " with --uniform"
        elif rules:
            counts = [
                {kv_heads * group: (0.0, None) for kv_heads, group in equal_shapes(layer, rules)}
                for layer in layers
            ]
            possible = sorted({total - kept for kept in cheapest_picks(counts)} - {0, total})
        if rules:
            condition = " in a shape that the runtime loads"
        if not possible and rules:
            raise ManyheadsError(
                "the runtime loads this model with no fewer heads; leave out --for, or try share"
            )
        if not possible:
            reason = (
                "no smaller shape gives every layer the same heads" if self.uniform else "one head is left"
            )
            raise ManyheadsError(f"nothing can be removed: {reason}")
        if self.max_drop is not None:
            return possible
        if self.keep is not None:
            if total - self.keep not in possible:
                nearest = sorted(possible, key=lambda count: abs(total - count - (self.keep or 0)))[:2]
                raise ManyheadsError(
                    f"cannot keep {self.keep} of {total} heads{condition}; the nearest counts that work are "
                    + " and ".join(str(total - count) for count in sorted(nearest, reverse=True))
                )
            return [total - self.keep]
        wanted = round((self.share or 0) * total)
        if not 0 < wanted < total:
            raise ManyheadsError(
                f"--remove {self.share:.4%} of {total} heads rounds to {wanted}; between 1 and {total - 1} can go"
            )
        return [min(possible, key=lambda count: abs(count - wanted))]
