"""The figures of docs/pruning.md: `python -m benchmarks.pruning CASE [--fit quick] [--baselines] [--speed]`.

MANYHEADS_TEST_DATA names the folder of corpora. `--folder` keeps the checkpoint, or scores one that is already there.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import judging
from benchmarks.apart import run_edit
from benchmarks.judging import CONTEXT, CORPORA, print_rows, scorer
from manyheads.analysis.importance.ranker import Ranker
from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model
from manyheads.models.hooks.sites import ablated
from manyheads.models.model import HookedModel

CASES = {
    "gpt2-25": ("openai-community/gpt2", 0.25),
    "gpt2-50": ("openai-community/gpt2", 0.5),
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 0.75),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.25),
    "pythia": ("EleutherAI/pythia-70m", 0.25),
    "bert": ("google-bert/bert-base-uncased", 0.25),
    "modernbert": ("answerdotai/ModernBERT-base", 0.25),
    "t5": ("google-t5/t5-small", 0.25),
}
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


def michel_iterative(hooked: HookedModel, data: Path, count: int) -> set[Any]:
    """Score, mask the lowest tenth of all heads, and score again, until `count` are gone."""
    gone = set()
    examples = read_corpus(hooked, DataOptions(data), tokens=MICHEL_TOKENS, context=CONTEXT).examples
    while len(gone) < count:
        with ablated(hooked.layers, gone):
            scores = Ranker(hooked, examples, 0).scores("michel")
        step = min(count - len(gone), round(MICHEL_STEP * len(hooked.heads)))
        gone |= set(sorted((head for head in scores if head not in gone), key=scores.__getitem__)[:step])
    return gone


def flops(hooked: HookedModel, logits: int) -> int:
    """For one window, with logits at this many positions. Causal attention skips half of its keys."""
    weights = sum(
        each.numel() for layer in hooked.layers for each in layer.block.parameters() if each.ndim == 2
    )
    attention = sum(len(layer.head_ids) * layer.d_head for layer in hooked.layers) * CONTEXT
    return 2 * (CONTEXT * (weights + attention) + logits * hooked.d_model * hooked.vocabulary_size)


def print_speed(intact: HookedModel, pruned: HookedModel) -> None:
    """The two models take turns, so that the machine's drift hits both alike."""
    ids = torch.randint(1000, (1, CONTEXT))

    def seconds(hooked: HookedModel, logits: int) -> float:
        start = time.perf_counter()
        hooked.model(ids, logits_to_keep=logits)
        return time.perf_counter() - start

    print("\n| Pass | Fewer FLOPs | Less time | Ratio |\n| --- | --- | --- | --- |")
    for title, logits in (("Forward, with all logits", CONTEXT), ("Prefill, with the last token's", 1)):
        saved = median(1 - seconds(pruned, logits) / seconds(intact, logits) for _ in range(25))
        predicted = 1 - flops(pruned, logits) / flops(intact, logits)
        print(f"| {title} | {predicted:.1%} | {saved:.1%} | {saved / predicted:.2f} |")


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
        calibrating = f"--data={data}", f"--tokens={tokens}", f"--context={CONTEXT}"
        run_edit(folder, "prune", name, f"--remove={share}", f"--fit={arguments.fit}", *calibrating)
        with (
            open_model(name, None, LoadOptions("cpu")) as intact,
            open_model(folder, None, LoadOptions("cpu")) as pruned,
        ):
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
