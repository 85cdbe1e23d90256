"""`--prompts`: how well a model does the user's own task."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from manyheads.data.answers import continued
from manyheads.data.corpus import DataOptions
from manyheads.data.marks import prompt_text
from manyheads.data.prompts import refuse_token_ids
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.reading import chunks, greedy_replies, read_long
from manyheads.files.text.prompts import Prompt, read_prompts
from manyheads.models.generation import Reading
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium
from manyheads.models.model import BATCH_TOKENS, HookedModel
from manyheads.progress import track

_SPARE_TOKENS = 32  # that a reply may have beyond its answer's


@dataclass(frozen=True)
class TaskRow:
    prompt: list[int]
    answer: list[int]  # the first one's tokens
    answers: list[str]  # a reply may hold any of them
    where: str


def read_task(prompts: Any, data_options: DataOptions) -> list[Prompt]:
    """`prompts` is a file, its rows, or None."""
    if prompts is None:
        return []
    if not isinstance(prompts, str | PathLike):
        same = prompts is data_options.data
    else:
        prompts = Path(prompts)
        data = data_options.data if isinstance(data_options.data, list | tuple) else [data_options.data]
        same = any(
            prompts.resolve().is_relative_to(Path(item).resolve())
            for item in data
            if isinstance(item, PathLike)
        )
    if same:
        raise ManyheadsError(
            "--data holds the rows of --prompts, which would flatter their score; give other text"
        )
    return read_prompts(prompts, data_options.encoding)


def tokenize_task(hooked: HookedModel, prompts: Sequence[Prompt]) -> list[TaskRow]:
    if not prompts:
        return []
    if hooked.kind not in (Kind.CAUSAL, Kind.SEQ2SEQ) or hooked.medium != Medium.TEXT:
        raise ManyheadsError(
            f"--prompts scores the text that a model writes after a prompt, and {hooked.name} is a {hooked.kind} "
            f"that reads {hooked.medium}; give its examples, with any labels, as --data"
        )
    tokenizing = Tokenizing(hooked)
    rows = [_row(tokenizing, prompt) for prompt in prompts]
    _require_room(hooked, rows)
    # The check reads a prompt in one pass, which only a short one can afford.
    short = [prompt for prompt, row in zip(prompts, rows, strict=True) if len(row.prompt) <= BATCH_TOKENS]
    refuse_token_ids(tokenizing, short)
    return rows


def task_figures(hooked: HookedModel, rows: Sequence[TaskRow]) -> dict[str, Any] | None:
    """The share of greedy replies that hold their answer, and the mean loss of the answers' tokens."""
    if not rows:
        return None
    _require_room(hooked, rows)
    scored = [_answer_loss(hooked, row) for row in track(rows, "Scoring the prompts")]
    # Where each token of the answer is the likeliest, the reply begins with it, and need not be written.
    unsure = [row for row, (_, exact) in zip(rows, scored, strict=True) if not exact]
    replies = zip(unsure, _replies(hooked, unsure), strict=True)
    wrong = sum(not any(answer in reply for answer in row.answers) for row, reply in replies)
    return {
        "accuracy": (len(rows) - wrong) / len(rows),
        "loss": sum(loss for loss, _ in scored) / sum(len(row.answer) for row in rows),
        "prompts": len(rows),
    }


def _row(tokenizing: Tokenizing, prompt: Prompt) -> TaskRow:
    text = prompt_text(tokenizing.tokenizer, prompt.prompt, prompt.where)
    if tokenizing.hooked.has_decoder:
        ids, answer = tokenizing.token_ids(text), tokenizing.token_ids(prompt.answers[0])
    else:
        joined = continued(tokenizing, text, prompt.answers[:1], may_shorten=True)
        ids, answer = joined.context, list(joined.endings[0])
    if isinstance(prompt.prompt, str):  # a chat template writes its own special tokens
        ids = tokenizing.with_default_specials(ids)
    if not ids or not answer:
        raise ManyheadsError(f"{prompt.where}: the prompt or its answer has no tokens; fill it in")
    return TaskRow(ids, answer, [each.strip() for each in prompt.answers], prompt.where)


def _require_room(hooked: HookedModel, rows: Sequence[TaskRow]) -> None:
    for row in rows:
        parts = len(row.prompt), len(row.answer)
        if (length := max(parts) if hooked.has_decoder else sum(parts)) > hooked.context:
            raise ManyheadsError(
                f"{row.where} needs {length:,} tokens, and {hooked.name} takes {hooked.context:,}. A prompt is "
                "never cut; shorten it, or delete the row"
            )


def _after_prompt(hooked: HookedModel, row: TaskRow) -> Reading:
    if not hooked.has_decoder:
        return read_long(hooked, row.prompt)
    encoded = hooked.model.get_encoder()(input_ids=torch.tensor([row.prompt], device=hooked.device))
    reading = Reading(hooked, {"encoder_outputs": encoded}, torch.empty(0))
    reading.feed(torch.tensor([[hooked.decoder_start_id, *Tokenizing(hooked).default_specials[0]]]))
    return reading


def _answer_loss(hooked: HookedModel, row: TaskRow) -> tuple[float, bool]:
    """The nats of all the answer's tokens, and whether each was the likeliest."""
    reading = _after_prompt(hooked, row)
    loss, exact = 0.0, True
    for chunk in chunks(len(row.answer)):
        tokens = torch.tensor(row.answer[chunk], device=reading.logits.device)
        logits = torch.cat([reading.logits, reading.feed(tokens[None])[0, :-1]])
        loss += cross_entropy(logits, tokens, reduction="sum").item()
        exact = exact and torch.equal(logits.argmax(-1), tokens)
    return loss, exact


def _replies(hooked: HookedModel, rows: Sequence[TaskRow]) -> list[str]:
    most = [len(row.answer) + _SPARE_TOKENS for row in rows]
    if not hooked.has_decoder:
        return greedy_replies(hooked, [row.prompt for row in rows], most)
    return [
        hooked.tokenizer.decode(_after_prompt(hooked, row).greedy(min(tokens, hooked.context - 1))[0])
        for row, tokens in zip(track(rows, "Answering"), most, strict=True)
    ]
