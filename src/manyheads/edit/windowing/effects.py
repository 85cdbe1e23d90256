"""What every window of every KV head would do to the model's predictions, from one pass over one document.

To first order, another window changes a prediction by the gradient at the head's output `z` times the change in
`z`. The pass runs under the windows that have been chosen so far, so it shows which heads the model leans on once
others have lost their reach. The windows are only simulated here: the cache stays whole, so that a head can be
given its context back.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from manyheads.compute.memory import return_freed_memory
from manyheads.data.probes.recall import RecallDocument
from manyheads.edit.windowing.banded import in_bfloat16, windowed_attention
from manyheads.edit.windowing.options import Choice, Options, Window, Windows
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.models.generation import Reading, read
from manyheads.models.hooks.own_attention import AttentionInputs, attending_with
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel

_SUREST = 30  # log-odds. Far beyond this, a probability cannot be told from one.


@dataclass(frozen=True)
class Effects:
    """Changes are counted from each KV head's last option, which leaves it as it is."""

    on_text: Float[Tensor, "runs kv_heads options"]  # on the log-probability of a run of ordinary text
    on_answers: Float[Tensor, "answers kv_heads options"]  # on the log-odds that a whole answer is right
    log_odds: Float[Tensor, " answers"]  # with every head on its last option, as the linear model has it
    is_needle: Bool[Tensor, " answers"]  # the other answers are runs of a quotation

    @classmethod
    def joined(cls, parts: Sequence["Effects"]) -> "Effects":
        return cls(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})


def measure_effects(
    hooked: HookedModel,
    document: RecallDocument,
    options: Options,
    choice: Choice,
    settings: WindowSettings,
    *,
    rounded: bool,
) -> Effects:
    """Only the end of the document is differentiated, a piece at a time, which bounds the time and the memory."""
    ids = torch.tensor(document.ids, device=hooked.device)
    text_end = document.questions_start
    text_start = max(1, text_end - min(settings.piece_tokens, len(ids) // 4))
    filler = [position for stretch in document.filler for position in stretch]
    scored = [position for position in filler if text_start <= position < text_end - 1]
    needles = [list(answer.positions) for answer in document.needles]
    quoted = [run for answer in document.quotes for run in _runs(answer.positions, settings.run_length)]
    answers = sorted(needles + quoted)

    simulation = _Simulation(options, options.chosen(choice), rounded, tokens_read=text_start)
    with attending_with(hooked.live_layers, simulation.attend):
        reading = read(hooked, ids[None, :text_start])
        score = partial(_log_probabilities, ids, scored, text_start)
        _, by_position = simulation.differentiate(reading, ids[text_start:text_end], score)
        on_text = _summed(by_position, _runs(scored, settings.run_length), text_start)

        log_odds = torch.zeros(0)
        on_answers = on_text[:0]
        for piece in _pieces(answers, text_end, settings.piece_tokens):
            # An answer is credited with all that happens after the answer before it, which includes its question.
            bounds = [simulation.tokens_read, *(answer[-1] for answer in piece)]
            questions = [range(start, end) for start, end in pairwise(bounds)]
            score = partial(_log_odds, ids, piece, bounds[0])
            scores, by_position = simulation.differentiate(reading, ids[bounds[0] : bounds[-1]], score)
            log_odds = torch.cat([log_odds, scores])
            on_answers = torch.cat([on_answers, _summed(by_position, questions, bounds[0])])

    # So far the effects are counted from the windows that the document was read under.
    return Effects(
        on_text=on_text - on_text[..., -1:],
        on_answers=on_answers - on_answers[..., -1:],
        log_odds=log_odds + on_answers[..., -1].sum(1),
        is_needle=torch.tensor([answer in needles for answer in answers], dtype=torch.bool),
    )


@dataclass
class _Simulation:
    options: Options
    windows: Windows
    rounded: bool  # whether attention runs in bfloat16
    tokens_read: int  # including those of the pass that is running
    _calls: dict[Layer, tuple[AttentionInputs, Tensor]] = field(default_factory=dict)

    def attend(self, layer: Layer, inputs: AttentionInputs) -> Tensor:
        dtype = inputs.query.dtype
        if self.rounded:
            inputs = in_bfloat16(inputs)
        z = self._z(layer, inputs, self.windows[layer]).to(dtype)
        if torch.is_grad_enabled():
            self._calls[layer] = inputs, z.requires_grad_()
        return z

    def differentiate(
        self, reading: Reading, ids: Tensor, score: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Float[Tensor, "position kv_heads options"]]:
        """Read on. Gives the scores of the logits, and how each option changes their sum through each position."""
        self.tokens_read += len(ids)
        return_freed_memory()
        with torch.enable_grad():
            scores = score(reading.feed(ids[None])[0])
            gradients = torch.autograd.grad(scores.sum(), [z for _, z in self._calls.values()])
        effects = [
            self._layer_effects(layer, gradient)
            for layer, gradient in zip(list(self._calls), gradients, strict=True)
        ]
        return scores.detach().cpu(), torch.cat(effects, 1)

    def _layer_effects(self, layer: Layer, gradient: Tensor) -> Float[Tensor, "position kv_heads options"]:
        inputs, z = self._calls.pop(layer)
        by_option = []
        for windows in zip(*self.options.windows[layer], strict=True):
            change = self._z(layer, inputs, windows).float() - z
            by_option.append((change * gradient).sum(-1)[0].cpu())
        by_head = torch.stack(by_option, -1).transpose(0, 1)
        by_kv_head = by_head.new_zeros(len(by_head), layer.kv_heads, len(by_option))
        return by_kv_head.index_add_(1, torch.tensor(layer.kv_of_head), by_head)

    def _z(self, layer: Layer, inputs: AttentionInputs, windows: Sequence[Window]) -> Tensor:
        by_head = [windows[kv_head] for kv_head in layer.kv_of_head]
        has_own_window = layer.sliding_window is not None
        return windowed_attention(inputs, by_head, self.tokens_read, has_own_window=has_own_window)


def _log_probabilities(ids: Tensor, positions: Sequence[int], start: int, logits: Tensor) -> Tensor:
    """Of the token after each of `positions`. The first row of `logits` is position `start`."""
    index = torch.tensor(positions, dtype=torch.long, device=ids.device)
    return -cross_entropy(logits[index - start], ids[index + 1], reduction="none")


def _log_odds(ids: Tensor, answers: Sequence[Sequence[int]], start: int, logits: Tensor) -> Tensor:
    """That all the tokens of each answer are right. Unlike a loss, log-odds still move when the model is nearly
    sure, so a head is seen to matter while another one covers for it."""
    positions = torch.tensor([position for answer in answers for position in answer], device=ids.device)
    rows = logits[positions - 1 - start]
    right = ids[positions, None]
    token_odds = rows.gather(1, right)[:, 0] - rows.scatter(1, right, -torch.inf).logsumexp(1)
    by_answer = logsigmoid(token_odds.clamp(max=_SUREST)).split([len(answer) for answer in answers])
    log_probability = torch.stack([tokens.sum() for tokens in by_answer])
    return log_probability - torch.log(-torch.expm1(log_probability))


def _pieces(answers: Sequence[list[int]], start: int, length: int) -> list[list[list[int]]]:
    """The answers in groups that each span at most about `length` tokens, and all about as many."""
    if not answers:
        return []
    span = answers[-1][-1] - start + 1
    count = math.ceil(span / length)
    groups = groupby(answers, lambda answer: (answer[-1] - start) * count // span)
    return [list(group) for _, group in groups]


def _runs(positions: Sequence[int], length: int) -> list[list[int]]:
    return [list(positions[start : start + length]) for start in range(0, len(positions), length)]


def _summed(by_position: Tensor, groups: Sequence[Sequence[int]], start: int) -> Tensor:
    """One row for each group of positions. The first row of `by_position` is position `start`."""
    sums = by_position.new_zeros(len(groups), *by_position.shape[1:])
    for index, positions in enumerate(groups):
        sums[index] = by_position[[position - start for position in positions]].sum(0)
    return sums
