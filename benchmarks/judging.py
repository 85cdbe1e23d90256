"""Scores for the edit benchmarks, computed with stock transformers alone on text that no edit has seen."""

import csv
import math
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel

CORPORA = Path(os.environ.get("MANYHEADS_TEST_DATA", ".")) / "data"
TRANSLATE = "translate English to German: "
CONTEXT, LONG_CONTEXT = 256, 2048
_CHARACTERS = 700_000


@cache
def technical_text() -> str:
    """The Python language reference, as every Python ships it."""
    from pydoc_data.topics import topics

    return "".join(topics.values())


def windows(tokenizer: Any, text: str, count: int, length: int) -> torch.Tensor:
    ids = tokenizer(text[:_CHARACTERS], add_special_tokens=False, verbose=False)["input_ids"]
    whole = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    return whole[torch.linspace(0, len(whole) - 1, count).long()]


def perplexity(model: Any, tokenizer: Any, text: str, count: int = 16, length: int = 256) -> float:
    rows = windows(tokenizer, text, count, length)
    return math.exp(
        sum(model(row[None], labels=row[None], use_cache=False).loss.item() for row in rows) / count
    )


def copying(model: Any) -> float:
    runs = torch.randint(1000, 20000, (8, 50), generator=torch.Generator().manual_seed(0))
    guesses = model(torch.cat([runs, runs], 1), use_cache=False, logits_to_keep=50).logits.argmax(-1)
    return (guesses[:, :-1] == runs[:, 1:]).float().mean().item()


def masked_perplexity(model: Any, tokenizer: Any, text: str) -> float:
    generator, losses = torch.Generator().manual_seed(1), []
    for row in windows(tokenizer, text, 16, 254):
        hidden = torch.nn.functional.pad(torch.rand(len(row), generator=generator) < 0.15, (1, 1))
        ids = torch.tensor([tokenizer.cls_token_id, *row, tokenizer.sep_token_id])
        inputs, labels = ids.masked_fill(hidden, tokenizer.mask_token_id), ids.masked_fill(~hidden, -100)
        losses.append(model(inputs[None], labels=labels[None]).loss.item())
    return math.exp(sum(losses) / len(losses))


def sst2_accuracy(model: Any, tokenizer: Any) -> float:
    with (CORPORA / "sst2/dev.tsv").open(encoding="utf-8") as file:
        rows = sorted(
            csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE), key=lambda row: len(row["sentence"])
        )
    right = 0
    for start in range(0, len(rows), 32):
        batch = rows[start : start + 32]
        logits = model(
            **tokenizer([row["sentence"] for row in batch], padding=True, return_tensors="pt")
        ).logits
        right += sum(
            guess == int(row["label"]) for guess, row in zip(logits.argmax(-1).tolist(), batch, strict=True)
        )
    return right / len(rows)


def translation_prompts(split: str) -> list[str]:
    sentences = (
        (CORPORA / f"wikitext2/{split}.txt").read_text(encoding="utf-8").replace("\n", " ").split(" . ")
    )
    return [
        f"{TRANSLATE}{each.strip()}."
        for each in sentences
        if 40 < len(each) < 140 and not {"=", "@"} & set(each)
    ]


def own_translations(model: Any, tokenizer: Any) -> dict[str, torch.Tensor]:
    """Test sentences, labelled with the intact model's greedy German."""
    prompts = translation_prompts("test")
    batch = dict(tokenizer(prompts[:: len(prompts) // 64][:64], padding=True, return_tensors="pt"))
    written = model.generate(**batch, max_new_tokens=64)[:, 1:]
    return batch | {"labels": written.masked_fill(written == tokenizer.pad_token_id, -100).contiguous()}


def scorer(
    hooked: HookedModel, every_text: bool, test_windows: int = 16
) -> Callable[[Any], dict[str, float]]:
    tokenizer, test = hooked.tokenizer, (CORPORA / "wikitext2/test.txt").read_text(encoding="utf-8")
    if hooked.kind == Kind.CLASSIFIER:
        return lambda model: {"accuracy": sst2_accuracy(model, tokenizer)}
    if hooked.kind == Kind.MASKED:
        return lambda model: {"perplexity": masked_perplexity(model, tokenizer, test)}
    if hooked.kind == Kind.SEQ2SEQ:
        batch = own_translations(hooked.model, tokenizer)
        return lambda model: {"perplexity": model(**batch).loss.exp().item()}
    texts = {"perplexity": (test, test_windows, CONTEXT)}
    if every_text:
        texts["novel"] = (CORPORA / "books/pride_and_prejudice.txt").read_text(encoding="utf-8"), 12, CONTEXT
        texts["technical"] = technical_text(), 8, CONTEXT
        longest = min(hooked.context, LONG_CONTEXT)
        texts[f"at {longest:,} tokens"] = test, 3, longest
    return lambda model: {
        **{name: perplexity(model, tokenizer, *text) for name, text in texts.items()},
        "copying": copying(model),
    }


def print_rows(heading: str, rows: dict[str, dict[str, float]]) -> None:
    columns = list(rows["Intact"])
    print(f"\n| {heading} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for title, row in rows.items():
        print(f"| {title} | {' | '.join(f'{row[key]:.4g}' if key in row else '' for key in columns)} |")
