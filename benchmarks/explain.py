"""What `explain` costs beside a forward pass, and how large its page is: `python -m benchmarks.explain`.

Times are of the processor, so other work on the machine hardly moves them. Run it on one thread.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

import manyheads
from manyheads.data.prose import built_in_prose


def processor_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[8, 50, 200, 1000])
    parser.add_argument("--no-page", action="store_true")
    arguments = parser.parse_args()
    model = manyheads.load(arguments.model, device="cpu", dtype="fp32")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prose = " ".join(record.text.strip() for record in built_in_prose())
    ids = tokenizer(prose, add_special_tokens=False, verbose=False)["input_ids"]

    def explain(length: int, **request: int) -> manyheads.Explanation:
        return manyheads.explain(
            model, tokenizer.decode(ids[:length]), tokenizer=tokenizer, bos=False, **request
        )

    print("| Tokens | Forward pass | With the last logits only | `explain` and its `parts` | In passes |")
    print("| --- | --- | --- | --- | --- |")
    for length in arguments.lengths:
        run = partial(model, torch.tensor([ids[:length]]))
        with torch.no_grad():
            forward, last = processor_seconds(run, 3), processor_seconds(partial(run, logits_to_keep=1), 3)
        ours = processor_seconds(lambda length=length: explain(length).parts, 3)
        print(
            f"| {length:,} | {forward:.2f} s | {last:.2f} s | {ours:.2f} s | {ours / forward:.1f} ({ours / last:.1f}) |"
        )
    if arguments.no_page:
        return

    explained = explain(200, generate=30)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "why.html")
        bare, whole = (
            processor_seconds(partial(explained.save, page, roles=roles)) for roles in (False, True)
        )
        print(
            f"\nThe page for 200 + {len(explained.answer)} tokens is {page.stat().st_size / 1e6:.2f} MB. "
            f"It takes {whole:.0f} s, or {bare:.0f} s without roles."
        )


if __name__ == "__main__":
    main()
