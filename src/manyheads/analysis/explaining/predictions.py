"""Why this token? Its logit, split among the MLPs and the heads, and each head's part among the tokens that it read."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.analysis.explaining.parts import Part, Tally, by_size
from manyheads.analysis.explaining.recording import Recording
from manyheads.analysis.explaining.steps import HeldNorm, Written, bias_written, trace_back
from manyheads.models.hooks.attached import after_forward
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import Norm
from manyheads.models.weights.views import bias_of, matrix_of

_RIVALS = 5
_PIECE = 256


@dataclass(frozen=True, eq=False)
class Prediction:
    """One token, and what gave it its logit."""

    token: str
    token_id: int
    position: int  # at which it is predicted; in an encoder-decoder, among the decoder's tokens
    logit: float  # less the mean of the vocabulary's
    probability: float
    likeliest: list[tuple[str, float]] = field(
        repr=False
    )  # the model's first choices, with their probabilities
    _totals: list[Part] = field(repr=False)
    head_effects: dict[str, Tensor] = field(repr=False)  # by head: its effect from each source
    patterns: dict[str, Tensor] = field(repr=False)  # and its attention to each

    @cached_property
    def parts(self) -> list[Part]:
        """A part for each head and each source that it read, and one for each other node. The largest is first."""
        parts = []
        for node, _, total in self._totals:
            effects = self.head_effects[node].tolist() if node in self.head_effects else []
            read = [Part(node, source, effect) for source, effect in enumerate(effects) if effect]
            parts += read or [Part(node, None, total)]
        return by_size(parts)

    @property
    def by_node(self) -> dict[str, float]:
        """Each node's effect, with a head's summed over its sources. The largest is first."""
        return {part.node: part.effect for part in self._totals}

    def by_source(self, *, decoder: bool = False) -> list[float]:
        """What all heads carried from each token. An encoder-decoder reads its input, and its `decoder`'s tokens."""
        rows = [row for node, row in self.head_effects.items() if node.startswith("dec.") == decoder]
        return torch.stack(rows).sum(0).tolist() if rows else []


@dataclass(frozen=True)
class _Call:
    """One module between the stream's end and the logits. Its tensors are [predictions, width]."""

    module: nn.Module
    inputs: Tensor
    output: Tensor


@contextmanager
def recording_task_head(
    hooked: HookedModel, recorded: Recording, positions: Sequence[int]
) -> Iterator[list[_Call]]:
    """The linear layers and norms after the stream's end, in the order in which they run."""
    model = hooked.model
    unembedding = model.get_output_embeddings()
    blocks = [block.module for block in recorded.blocks]
    known = {module for block in blocks for module in block.modules()}
    known |= {norm.module for norms in recorded.streams.norms.values() for norm in norms}
    calls: list[_Call] = []
    has_ended = False

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # The unembedding is given only the rows that are asked for.
        rows = slice(None) if module is unembedding else list(positions)
        if has_ended and not (calls and calls[-1].module is unembedding):
            calls.append(_Call(module, inputs[0][0, rows].float(), output[0, rows].float()))

    def note_end(*_: Any) -> None:
        nonlocal has_ended
        has_ended = True

    with ExitStack() as hooks:
        hooks.enter_context(after_forward(blocks[-1], note_end))
        for path, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.LayerNorm) and module not in known and "pooler" not in path:
                hooks.enter_context(after_forward(module, note))
        yield calls


def explain_predictions(
    hooked: HookedModel,
    recorded: Recording,
    task_head: Sequence[_Call],
    logits: Float[Tensor, "predictions vocabulary"],
    positions: Sequence[int],
    tokens: Sequence[tuple[int, str]],
) -> list[Prediction]:
    """`tokens` has the id and the text of the token to explain at each of the positions."""
    readers, at = torch.arange(len(positions)), torch.tensor(positions)
    ids = torch.tensor([token for token, _ in tokens])
    centred = torch.full_like(logits, -1 / logits.shape[1])
    centred[readers, ids] += 1
    directions, biases = _through_task_head(hooked, task_head, recorded.end[list(positions)], logits, centred)

    steps = recorded.steps[hooked.has_decoder]
    tally = Tally.empty(recorded.nodes(), len(positions))
    by_source: dict[str, Tensor] = {}
    patterns: dict[str, Tensor] = {}
    for written in biases:
        tally.add(readers, written)
    for _, written in trace_back(steps, directions, at, torch.full_like(at, len(steps))):
        tally.add(readers, written)
        if written.by_source is not None and written.pattern is not None:
            by_source.update(zip(written.nodes, written.by_source.cpu().unbind(1), strict=True))
            patterns.update(zip(written.nodes, written.pattern.cpu().unbind(1), strict=True))
    totals = (logits[readers, ids] - logits.mean(-1)).cpu()
    tally.require_total(totals, hooked, recorded.end.dtype, "the logit")

    probabilities = logits.softmax(-1)
    likeliest = probabilities.topk(min(_RIVALS, logits.shape[1]))
    return [
        Prediction(
            text,
            token,
            positions[row],
            totals[row].item(),
            probabilities[row, token].item(),
            [
                (hooked.tokenizer.decode([rival]), probability)
                for rival, probability in zip(
                    likeliest.indices[row].tolist(), likeliest.values[row].tolist(), strict=True
                )
            ],
            tally.parts(row),
            {node: effects[row] for node, effects in by_source.items()},
            {node: pattern[row] for node, pattern in patterns.items()},
        )
        for row, (token, text) in enumerate(tokens)
    ]


def _through_task_head(
    hooked: HookedModel, calls: Sequence[_Call], end: Tensor, logits: Tensor, directions: Tensor
) -> tuple[Tensor, list[Written]]:
    """From directions that read the logits to those that read the stream's end, and the biases on the way.

    What happens between two modules acts on each number by itself: a scale, a soft cap, or a masked model's
    activation. It is held at the ratio that it had, as a norm's divisor is.
    """
    bias = getattr(hooked.model, "final_logits_bias", None)  # BART adds it outside any module
    written = bias_written(directions, None if bias is None else bias[0])
    later = logits if bias is None else logits - bias.to(logits)
    for call in reversed(calls):
        directions = _held_ratio(later, call.output) * directions.to(call.output)
        if isinstance(call.module, nn.LayerNorm):
            norm = HeldNorm.at(Norm(call.module, call.module.eps), call.inputs)
            directions, from_bias = norm.back(directions, torch.arange(len(directions)))
            written += from_bias
        else:
            written += bias_written(directions, bias_of(call.module))
            directions = _long_product(directions, matrix_of(call.module).T)
        later = call.inputs
    return _held_ratio(later, end.float()) * directions.to(end.device), written


def _long_product(directions: Tensor, matrix: Tensor) -> Tensor:
    """In pieces, since one running sum over a whole vocabulary loses digits that GPT-2's large activations need."""
    pieces = zip(directions.split(_PIECE, 1), matrix.split(_PIECE), strict=True)
    return torch.stack([left @ right.float() for left, right in pieces]).sum(0)


def _held_ratio(after: Tensor, before: Tensor) -> Tensor:
    return torch.where(before == 0, 1, after.to(before) / before)
