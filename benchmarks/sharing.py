"""The figures of docs/sharing.md: `python -m benchmarks.sharing CASE [--baselines] [--heal STEPS] [--speed]`.

MANYHEADS_TEST_DATA names the folder of corpora. `--folder` keeps the checkpoint, or scores one that is already there.
Other flags go to `manyheads share`.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.apart import run_edit
from benchmarks.judging import CORPORA, LONG_CONTEXT, print_rows, scorer
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model
from manyheads.models.model import HookedModel

CASES = {
    "gpt2-6": ("openai-community/gpt2", 6, 16384),
    "gpt2-3": ("openai-community/gpt2", 3, 16384),
    "gpt2-1": ("openai-community/gpt2", 1, 16384),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 16384),
    "smollm2-1.7b": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 16, 4096),
}
LARGE_CASES = ("smollm2-1.7b",)  # scored on 8 test windows and copying alone
DECODED = 24


def print_speed(subjects: dict[str, HookedModel], batch: int) -> None:
    """The models decode in turns, so that the machine's drift hits all alike."""
    length = min(LONG_CONTEXT, *(hooked.context for hooked in subjects.values())) - DECODED
    prompt = torch.randint(1000, (1, length))
    caches, sizes, seconds = {}, {}, {title: [] for title in subjects}
    for title, hooked in subjects.items():
        output = hooked.model.generate(prompt, max_new_tokens=1, return_dict_in_generate=True)
        caches[title] = output[hooked.cache_argument]
        caches[title].batch_repeat_interleave(batch)
        tensors = [tensor for layer in caches[title].layers for tensor in (layer.keys, layer.values)]
        sizes[title] = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    for _ in range(DECODED):
        for title, hooked in subjects.items():
            start = time.perf_counter()
            hooked.model(prompt[:, :1].expand(batch, 1), **{hooked.cache_argument: caches[title]})
            seconds[title].append(time.perf_counter() - start)
    rows = {
        title: {"cache, MiB": sizes[title] / 2**20, "tokens a second": batch / median(seconds[title])}
        for title in subjects
    }
    print_rows(f"Batch of {batch} after {length:,} tokens", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--baselines", action="store_true")
    parser.add_argument("--heal", metavar="STEPS")
    parser.add_argument("--speed", action="store_true", help="measure cache and decoding, and not quality")
    arguments, flags = parser.parse_known_args()
    name, kv_heads, tokens = CASES[arguments.case]
    share = "share", name, f"--kv-heads={kv_heads}"
    with tempfile.TemporaryDirectory() as scratch:
        shared = arguments.folder or Path(scratch) / "shared"
        folders = {"Intact": name, "share": shared}
        data = CORPORA / "wikitext2"
        run_edit(
            shared, *share, f"--data={data / 'valid.txt'}", f"--tokens={tokens}", "--context=256", *flags
        )
        if arguments.baselines:
            folders["Averaging"] = run_edit(Path(scratch) / "averaged", *share, "--method=mean")
        if arguments.heal:
            heal = (
                "heal",
                shared,
                f"--teacher={name}",
                f"--data={data / 'train.txt'}",
                f"--steps={arguments.heal}",
            )
            folders["heal"] = run_edit(shared.with_name(f"{shared.name}-healed"), *heal)
        if arguments.speed:
            with (
                open_model(name, None, LoadOptions("cpu")) as intact,
                open_model(shared, None, LoadOptions("cpu")) as small,
            ):
                for batch in (1, 8):
                    print_speed({"Intact": intact, "share": small}, batch)
            return
        rows, large = {}, arguments.case in LARGE_CASES
        for title, folder in folders.items():
            with open_model(folder, None, LoadOptions("cpu")) as hooked:
                score = scorer(hooked, title != "Averaging" and not large, 8 if large else 16)
                rows[title] = score(hooked.model)
        print_rows(name, rows)


if __name__ == "__main__":
    main()
