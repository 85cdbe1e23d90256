"""Prompts as a batch, and the metric that is read from its logits: one number a prompt."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from manyheads.data.answers import Tokens, followed_by
from manyheads.data.prompts import TokenizedPrompt
from manyheads.errors import ManyheadsError
from manyheads.models.batch import Example
from manyheads.models.hooks.residual import has_mlp
from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.models.layers import Layer
from manyheads.models.model import BATCH_TOKENS, HookedModel

# From the last logits, [prompts, vocabulary], and the rows as the user gave them, to one number a row.
Metric = Callable[[Tensor, list[Any]], Any]


def metric_name(prompts: Sequence[TokenizedPrompt], metric: Metric | None) -> str:
    if metric is not None:
        return getattr(metric, "__name__", type(metric).__name__)
    if not any(prompt.wrongs for prompt in prompts):
        return "probability" if prompts[0].in_probability else "log-probability"
    if prompts[0].in_probability:
        return "probability difference"
    return "logit difference" if all(map(_compares_two_logits, prompts)) else "log-probability difference"


def _compares_two_logits(prompt: TokenizedPrompt) -> bool:
    return isinstance(prompt.answer, int) and isinstance(prompt.wrong, int)


def continuations(prompt: TokenizedPrompt) -> list[Tokens]:
    """The fewest runs of tokens to put after the prompt so that every token of every answer gets predicted."""
    needed = {tokens[:-1] for tokens in (*prompt.answers, *prompt.wrongs)} or {()}
    beginnings = {tokens[:length] for tokens in needed for length in range(len(tokens))}
    return sorted(needed - beginnings)


class _AnswerIndex:
    """Every token of every answer in one flat list, with the read that predicts it."""

    def __init__(self, prompts: Sequence[TokenizedPrompt], read_of: dict[tuple[int, Tokens], int]) -> None:
        self.reads: list[int] = []
        self.tokens: list[int] = []
        self.answer_of_token: list[int] = []
        self.signs: list[int] = []
        self.prompt_of_answer: list[int] = []
        for index, prompt in enumerate(prompts):
            for sign, side in ((1, prompt.answers), (-1, prompt.wrongs)):
                for answer in side:
                    self.reads += [read_of[index, answer[:length]] for length in range(len(answer))]
                    self.tokens += answer
                    self.answer_of_token += [len(self.signs)] * len(answer)
                    self.signs.append(sign)
                    self.prompt_of_answer.append(index)


class PromptBatch:
    """A batch with one row for each continuation of each prompt. With answers of one token, that is one row a prompt.

    The metric needs the logits at a few places only, the reads, which are in the order of the rows.
    """

    def __init__(
        self, hooked: HookedModel, prompts: Sequence[TokenizedPrompt], metric: Metric | None = None
    ) -> None:
        self.hooked = hooked
        self.prompts = prompts
        self._metric = metric
        self.owners: list[int] = []  # each row's prompt
        self.read_rows: list[int] = []
        self.read_positions: list[int] = []
        reads: dict[tuple[int, Tokens], int] = {}  # by the prompt, and the answer's tokens so far
        examples: list[Example] = []
        for index, prompt in enumerate(prompts):
            for tokens in continuations(prompt):
                for length in range(len(tokens) + 1):
                    if (index, tokens[:length]) not in reads:
                        reads[index, tokens[:length]] = len(self.read_rows)
                        self.read_rows.append(len(examples))
                        self.read_positions.append(prompt.position + length)
                examples.append(followed_by(prompt.example, tokens))
                self.owners.append(index)
        [self.batch] = hooked.batches(examples, len(examples) * max(map(len, examples)))
        # The only logits that the metric needs: each prompt's answer, and then each one's wrong answer.
        self.columns: list[int] | None = None
        if metric is None and all(map(_compares_two_logits, prompts)):
            self.columns = [prompt.answers[0][0] for prompt in prompts] + [
                prompt.wrongs[0][0] for prompt in prompts
            ]
        self._answer_index = _AnswerIndex(prompts, reads)

    def corrupted(self) -> "PromptBatch":
        """The corrupted prompts, row for row."""
        return PromptBatch(self.hooked, [prompt.corrupt or prompt for prompt in self.prompts], self._metric)

    def run(self) -> Float[Tensor, " prompts"]:
        """The metric, from a forward pass of the model."""
        logits = self._logits()
        return self.metric(logits if self.columns is None else logits[:, self.columns])

    def answered(self) -> Bool[Tensor, " prompts"]:
        """Whether the model's likeliest tokens spell one of the prompt's answers."""
        index = self._answer_index
        likeliest = self._logits().argmax(-1).cpu()[index.reads]
        misses = _sums((likeliest != torch.tensor(index.tokens)).int(), index.answer_of_token)
        return _sums(((misses == 0) & (torch.tensor(index.signs) > 0)).int(), index.prompt_of_answer) > 0

    def _logits(self) -> Float[Tensor, "reads vocabulary"]:
        positions = None
        if self.hooked.kind in LANGUAGE_MODELS:
            positions = torch.zeros_like(
                self.batch.queries(self.hooked.layers[-1])[1], device=self.hooked.device
            )
            positions[self.read_rows, self.read_positions] = True
        return self.hooked.outputs(self.batch, positions)

    def metric(self, logits: Float[Tensor, "reads columns"]) -> Float[Tensor, " prompts"]:
        """`logits` has only the `columns`, if there are any."""
        if self._metric is not None:
            return _user_metric(self._metric, logits, [prompt.row for prompt in self.prompts])
        if self.columns is not None:
            return logits.diagonal() - logits.diagonal(len(self.prompts))
        index = self._answer_index
        by_answer = _sums(logits.log_softmax(-1)[index.reads, index.tokens], index.answer_of_token)
        if self.prompts[0].in_probability:
            by_answer = by_answer.exp()
        return _sums(by_answer * by_answer.new_tensor(index.signs), index.prompt_of_answer)

    def by_prompt(self, by_row: Tensor) -> Tensor:
        """Add up the rows of each prompt."""
        return _sums(by_row, self.owners)

    def alignment(self, layer: Layer) -> Int[Tensor, "rows position"]:
        """For each position of the layer's queries, the corrupted row's position that stands for it."""
        width = self.batch.queries(layer)[0].shape[1]
        rows = []
        for owner, example in zip(self.owners, self.batch.examples, strict=True):
            if layer.in_decoder and self.prompts[owner].example.decoder_ids and example.decoder_ids:
                row = list(range(len(example.decoder_ids)))
            else:
                row = self.prompts[owner].counterparts(range(len(example)))
            rows.append(row + row[-1:] * (width - len(row)))  # padding stands for the last token
        return torch.tensor(rows, device=layer.device)

    def tail(self, starts: Sequence[int] | None = None, within: "Tail | None" = None) -> "Tail":
        """Each row from its prompt's start on, which by default is its first difference from the corrupted prompt."""
        ends = torch.tensor([len(example) for example in self.batch.examples])
        first = torch.tensor(starts or [prompt.shared_prefix for prompt in self.prompts])[self.owners]
        width = int((ends - first).max())
        limit = ends.max() if within is None else within.positions[:, -1].cpu() + 1
        first = first.minimum(limit - width)
        reads = torch.tensor(self.read_rows), torch.tensor(self.read_positions) - first[self.read_rows]
        return Tail((first[:, None] + torch.arange(width)).to(self.hooked.device), reads)


class Tail(NamedTuple):
    """Equally many positions of each row of a batch, up to its end."""

    positions: Int[Tensor, "rows chosen"]
    reads: tuple[Tensor, Tensor]  # the row of each read, and its index among that row's positions


def node_names(layer: Layer) -> list[str]:
    """A layer's heads, and then its MLP."""
    names = [str(head) for head in layer.heads]
    stack = "dec" if layer.in_decoder else layer.stack
    mlp = f"{stack}.MLP{layer.index}" if stack else f"MLP{layer.index}"
    return [*names, mlp] if has_mlp(layer) else names


def group_prompts(
    hooked: HookedModel,
    prompts: Sequence[TokenizedPrompt],
    *,
    changed_tokens: int | None = None,
) -> list[list[int]]:
    """The prompts' indices in groups that each make one batch.

    A batch has about BATCH_TOKENS tokens or, with `changed_tokens`, about that many from the first difference on.
    """
    rows = [continuations(prompt) for prompt in prompts]
    lengths = [
        len(prompt.example) + max(map(len, endings)) for prompt, endings in zip(prompts, rows, strict=True)
    ]
    costs = lengths
    if changed_tokens is not None:
        costs = [length - prompt.shared_prefix for length, prompt in zip(lengths, prompts, strict=True)]
    most_tokens = BATCH_TOKENS if changed_tokens is None else 4 * BATCH_TOKENS
    # Some classifiers cannot be given padding, and so take one row at a time.
    takes_several = len(hooked.batches([Example([0])] * 2)) == 1

    def fits(group: list[int]) -> bool:
        count = sum(len(rows[index]) for index in group)
        within_cost = count * costs[group[-1]] <= (changed_tokens or BATCH_TOKENS)
        return takes_several and within_cost and count * max(lengths[index] for index in group) <= most_tokens

    groups: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: (costs[index], lengths[index])):
        if groups and fits([*groups[-1], index]):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _sums(values: Tensor, groups: Sequence[int]) -> Tensor:
    """Add up the rows of each group. The groups are numbered in order."""
    totals = values.new_zeros(groups[-1] + 1, *values.shape[1:])
    return totals.index_add(0, torch.tensor(groups, device=values.device), values)


def _user_metric(metric: Metric, logits: Tensor, rows: list[Any]) -> Tensor:
    try:
        result = metric(logits, rows)
    except RuntimeError:
        if not logits.requires_grad:
            raise
        result = metric(logits.detach(), rows)  # numpy, for one, takes no tensor that has a gradient
    try:
        if isinstance(result, list | tuple) and all(isinstance(value, Tensor) for value in result):
            result = torch.stack(list(result))  # keeps their gradients
        values = torch.as_tensor(result).to(logits)
    except (TypeError, ValueError, RuntimeError):
        raise ManyheadsError(
            f"the metric returned {type(result).__name__}; return one number a row"
        ) from None
    if values.shape not in ((len(rows),), (len(rows), 1)):
        raise ManyheadsError(
            f"the metric returned the shape {tuple(values.shape)} for {len(rows)} rows; return one number a row, "
            "and take no mean"
        )
    if not values.isfinite().all():
        raise ManyheadsError("the metric is not finite; check it for a division by zero or log(0)")
    return values.reshape(len(rows))
