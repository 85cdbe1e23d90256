"""A residual stream as the steps that made it, each of which is linear once its norm's divisor is held.

Whatever reads the stream does so along a direction. Taking that direction back through the steps, from the last to
the first, splits the reading among the embedding, the heads, the MLPs and the biases, with nothing left over.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from manyheads.models.hooks.attention import Scoring
from manyheads.models.layers import Layer
from manyheads.models.weights.norms import Norm
from manyheads.models.weights.rotary import Rotation
from manyheads.models.weights.views import bias_of, matrix_of, read_weights

EMBED, BIAS, ROUNDING = "embed", "bias", "rounding"

Directions = Float[Tensor, "readers d_model"]
Positions = Int[Tensor, " readers"]


@dataclass(frozen=True)
class Written:
    """What one step gave to each reader."""

    nodes: list[str]
    effects: Tensor  # [readers, nodes]
    # Of heads alone: the same by source token, and their attention, both as [readers, heads, key].
    by_source: Tensor | None = None
    pattern: Tensor | None = None


def _of_one(node: str, effects: Tensor) -> Written:
    return Written([node], effects[:, None])


@dataclass(frozen=True)
class Write:
    """A vector at each position, which is added to the stream."""

    node: str
    vectors: Tensor

    def back(self, directions: Directions, positions: Positions) -> tuple[Tensor, list[Written]]:
        vectors = self.vectors[positions.to(self.vectors.device)].to(directions)
        return directions, [_of_one(self.node, (directions * vectors).sum(-1))]


@dataclass(frozen=True)
class HeldNorm:
    """A norm, with the divisor that it had at each position. A constant factor has none."""

    norm: Norm
    divisors: Tensor | None  # [position, 1]

    @classmethod
    def at(cls, norm: Norm, inputs: Tensor) -> "HeldNorm":
        return cls(norm, None if norm.module is None else norm.divisor(inputs).view(-1, 1))

    def back(self, directions: Directions, positions: Positions) -> tuple[Tensor, list[Written]]:
        folded = self.norm.folded(directions)
        if self.divisors is not None:
            folded = folded / self.divisors[positions.to(self.divisors.device)].to(folded)
        return folded, bias_written(directions, self.norm.bias)


def bias_written(directions: Tensor, bias: Tensor | None) -> list[Written]:
    return [] if bias is None else [_of_one(BIAS, directions @ bias.to(directions))]


@dataclass
class Attention:
    """One attention layer in one pass. Its tensors are [heads, position, d_head], and are filled in as it runs."""

    layer: Layer
    depth: int  # how many of its stream's steps came before it
    before: HeldNorm = field(default_factory=lambda: HeldNorm(Norm(), None))
    after: HeldNorm = field(default_factory=lambda: HeldNorm(Norm(), None))
    rotation: Rotation | None = None
    qk_divisors: list[Tensor | None] = field(default_factory=lambda: [None, None])  # [heads, position, 1]
    scoring: Scoring = field(default_factory=lambda: Scoring(1.0))
    query: Tensor = field(default_factory=torch.Tensor)
    key: Tensor = field(default_factory=torch.Tensor)  # this and `value` have a row for each group
    value: Tensor = field(default_factory=torch.Tensor)
    group_of_head: list[int] = field(default_factory=list)
    gate: Tensor | None = None
    z: Tensor = field(default_factory=torch.Tensor)
    # Heads whose `z` the user has replaced, so that it comes from no source token.
    replaced: list[int] = field(default_factory=list)
    value_bias: Tensor | None = (
        None  # [heads, 1, d_head], where it counts as a bias and not as part of the values
    )

    def with_value_bias_apart(self) -> "Attention":
        """A head writes the bias of its values wherever it looks, so that part says nothing of what it read."""
        if not self.layer.head_ids or (bias := read_weights(self.layer).b_V) is None:
            return self
        by_head = bias[list(self.layer.kv_of_head)]
        by_head[self.replaced] = 0
        return replace(self, value_bias=by_head[:, None])

    def scores(self, positions: Positions) -> Float[Tensor, "readers heads key"]:
        positions = positions.to(self.query.device)
        scoring = self.scoring.of_queries(positions, self.key.shape[1])
        return scoring.scores(self.query[None, :, positions], self.key[None, self.group_of_head])[
            0
        ].transpose(0, 1)

    def pattern(self, positions: Positions) -> Float[Tensor, "readers heads key"]:
        scoring = self.scoring.of_queries(positions.to(self.query.device), self.key.shape[1])
        return scoring.softmax_(self.scores(positions).transpose(0, 1)[None])[0].transpose(0, 1)

    def sees(self, head: int, position: int) -> Tensor:
        """Which keys this head's mask lets through to this query."""
        scoring = self.scoring.of_heads([head])
        scoring = scoring.of_queries(torch.tensor([position], device=self.query.device), self.key.shape[1])
        return scoring.visible(self.query[None, :1, :1], self.key[None, :1])[0, 0, 0]

    def back(self, directions: Directions, positions: Positions) -> tuple[Tensor, list[Written]]:
        layer = self.layer
        at_output, written = self.after.back(directions.to(layer.device), positions)
        written += bias_written(at_output, bias_of(layer.out))
        if not layer.head_ids:
            return directions, written
        positions = positions.to(layer.device)
        at_z = (
            (at_output @ matrix_of(layer.out).float().T)
            .unflatten(1, (len(layer.head_ids), -1))
            .transpose(0, 1)
        )
        at_values = at_z if self.gate is None else at_z * self.gate[:, positions]
        pattern = self.pattern(positions)
        from_values = at_values @ self.value[self.group_of_head].float().mT
        if (rounded := self.scoring.rounded) is not None:
            from_values = torch.where(
                rounded.far[0][:, positions], at_values @ rounded.value[0].float().mT, from_values
            )
        if self.value_bias is not None:
            constant = at_values @ self.value_bias.mT
            from_values = from_values - constant
            written.append(_of_one(BIAS, (pattern.sum(-1) * constant[..., 0].T).sum(-1)))
        by_source = pattern * from_values.transpose(0, 1)
        effects = by_source.sum(-1)
        if self.replaced:
            by_source[:, self.replaced] = 0
            effects[:, self.replaced] = (at_z * self.z[:, positions]).sum(-1).T[:, self.replaced]
        return directions, [
            *written,
            Written([str(head) for head in layer.heads], effects, by_source, pattern),
        ]


Step = Write | HeldNorm | Attention


def trace_back(
    steps: list[Step], directions: Directions, positions: Positions, depths: Int[Tensor, " readers"]
) -> Iterator[tuple[Tensor, Written]]:
    """Split each reading, which is of the stream after its own `depths` of the steps.

    With what each step wrote come the indices of the readers that it reached.
    """
    directions = directions.clone()
    for depth in reversed(range(int(depths.max()))):
        readers = (depths > depth).nonzero()[:, 0]
        directions[readers], written = steps[depth].back(directions[readers], positions[readers])
        yield from ((readers, each) for each in written)
