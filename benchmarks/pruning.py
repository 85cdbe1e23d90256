"""The figures of docs/pruning.md: `python -m benchmarks.pruning CASE [--fit quick] [--baselines] [--speed]`.

MANYHEADS_TEST_DATA names the folder of corpora. `--folder` scores a checkpoint that is already there.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import judging
from benchmarks.apart import run_module
from benchmarks.judging import CORPORA
from manyheads.analysis.importance.michel import michel
from manyheads.data.corpus import TextRequest, read_corpus
from manyheads.models.gates import ablated
from manyheads.models.kinds import Kind
from manyheads.models.loading import Loading
from manyheads.models.opening import opened
from manyheads.models.subject import Subject
from manyheads.tasks.task import Task

CASES = {
    "gpt2-25": ("openai-community/gpt2", 0.25),
    "gpt2-50": ("openai-community/gpt2", 0.5),
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 0.75),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.25),
    "pythia": ("EleutherAI/pythia-70m", 0.25),
    "bert": ("google-bert/bert-base-uncased", 0.25),
    "t5": ("google-t5/t5-small", 0.25),
}
CONTEXT = 256
MICHEL_TOKENS, MICHEL_STEP = 2048, 0.1


def calibration(case: str, scratch: Path) -> tuple[Path, int]:
    if case == "sst2":
        return CORPORA / "sst2/train.tsv", 32768
    if case == "t5":
        (scratch / "prompts.txt").write_text(
            "\n".join(judging.translation_prompts("valid")), encoding="utf-8"
        )
        return scratch / "prompts.txt", 16384
    return CORPORA / "wikitext2/valid.txt", 16384


def scorer(subject: Subject, every_text: bool) -> Callable[[Any], dict[str, float]]:
    tokenizer, test = subject.tokenizer, (CORPORA / "wikitext2/test.txt").read_text(encoding="utf-8")
    if subject.kind == Kind.CLASSIFIER:
        return lambda model: {"accuracy": judging.sst2_accuracy(model, tokenizer)}
    if subject.kind == Kind.MASKED:
        return lambda model: {"perplexity": judging.masked_perplexity(model, tokenizer, test)}
    if subject.kind == Kind.SEQ2SEQ:
        batch = judging.own_translations(subject.model, tokenizer)
        return lambda model: {"perplexity": model(**batch).loss.exp().item()}
    texts = {"perplexity": (test, 16, CONTEXT)}
    if every_text:
        texts["novel"] = (CORPORA / "books/pride_and_prejudice.txt").read_text(encoding="utf-8"), 12, CONTEXT
        texts["technical"] = judging.technical_text(), 8, CONTEXT
        texts["at 1,024 tokens"] = test, 3, 1024
    return lambda model: {
        **{name: judging.perplexity(model, tokenizer, *text) for name, text in texts.items()},
        "copying": judging.copying(model),
    }


def michel_iterative(subject: Subject, data: Path, count: int) -> set[Any]:
    """Score, mask the lowest tenth of all heads, and score again, until `count` are gone."""
    task, gone = Task(subject), set()
    examples = read_corpus(subject, TextRequest(data), tokens=MICHEL_TOKENS, context=CONTEXT).examples
    batches = subject.batches(sorted(task.posed(examples, 0), key=len))
    while len(gone) < count:
        with ablated(subject.layers, gone):
            scores = michel(task, batches, 0)
        step = min(count - len(gone), round(MICHEL_STEP * len(subject.heads)))
        gone |= set(sorted((head for head in scores if head not in gone), key=scores.__getitem__)[:step])
    return gone


def flops(subject: Subject, logits: int) -> int:
    """For one window, with logits at this many positions. Causal attention skips half of its keys."""
    weights = sum(
        each.numel() for layer in subject.layers for each in layer.block.parameters() if each.ndim == 2
    )
    attention = sum(len(layer.numbers) * layer.d_head for layer in subject.layers) * CONTEXT
    return 2 * (CONTEXT * (weights + attention) + logits * subject.d_model * subject.vocabulary_size)


def print_speed(intact: Subject, pruned: Subject) -> None:
    """The two models take turns, so that the machine's drift hits both alike."""
    ids = torch.randint(1000, (1, CONTEXT))

    def seconds(subject: Subject, logits: int) -> float:
        start = time.perf_counter()
        subject.model(ids, logits_to_keep=logits)
        return time.perf_counter() - start

    print("\n| Pass | Fewer FLOPs | Less time | Ratio |\n| --- | --- | --- | --- |")
    for title, logits in (("Forward, with all logits", CONTEXT), ("Prefill, with the last token's", 1)):
        saved = median(1 - seconds(pruned, logits) / seconds(intact, logits) for _ in range(25))
        predicted = 1 - flops(pruned, logits) / flops(intact, logits)
        print(f"| {title} | {predicted:.1%} | {saved:.1%} | {saved / predicted:.2f} |")


def print_rows(heading: str, rows: dict[str, dict[str, float]]) -> None:
    columns = list(rows["Intact"])
    print(f"| {heading} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for title, row in rows.items():
        print(f"| {title} | {' | '.join(f'{row[key]:.4g}' if key in row else '' for key in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--fit", default="full")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--baselines", action="store_true")
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    name, share = CASES[arguments.case]
    with tempfile.TemporaryDirectory() as scratch:
        data, tokens = calibration(arguments.case, Path(scratch))
        folder = arguments.folder or Path(scratch) / "pruned"
        if not folder.exists():
            flags = {
                "remove": share,
                "fit": arguments.fit,
                "data": data,
                "tokens": tokens,
                "context": CONTEXT,
                "output": folder,
            }
            run = run_module(
                "manyheads", "prune", name, *(f"--{flag}={value}" for flag, value in flags.items()), "--json"
            )
            print(f"prune --fit {arguments.fit}: {run.seconds:.0f} s, {run.gibibytes:.2f} GiB\n")
        with opened(name, None, Loading("cpu")) as intact, opened(folder, None, Loading("cpu")) as pruned:
            score = scorer(intact, every_text=arguments.case.startswith("gpt2"))
            rows = {"Intact": score(intact.model), f"prune --fit {arguments.fit}": score(pruned.model)}
            if arguments.baselines:
                count, score = len(intact.heads) - len(pruned.heads), scorer(intact, every_text=False)
                masks = {
                    "Michel, iterative": michel_iterative(intact, data, count),
                    "Random": set(random.Random(0).sample(intact.heads, count)),
                }
                for title, heads in masks.items():
                    with ablated(intact.layers, heads):
                        rows[title] = score(intact.model)
            print_rows(f"{name}, {share:.0%}", rows)
            if arguments.speed:
                print_speed(intact, pruned)


if __name__ == "__main__":
    main()
