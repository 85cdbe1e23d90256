"""Time and memory against the size of the input: `python -m benchmarks.scaling tokens|file [MODEL]`.

MANYHEADS_TEST_DATA names the folder of corpora.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.apart import Finished, run_module
from benchmarks.judging import CORPORA

TEXT = CORPORA / "wikitext2/valid.txt"
TOKENS = 1024, 10240
MEGABYTES = 10, 1000


def print_row(title: str, small: Finished, large: Finished) -> None:
    seconds = f"{small.seconds:.1f} | {large.seconds:.1f} | {large.seconds / small.seconds:.1f}"
    print(f"| {title} | {seconds} | {small.gibibytes:.2f} | {large.gibibytes:.2f} |", flush=True)


def print_header(small: str, large: str) -> None:
    print(f"| Command | Seconds, {small} | {large} | Ratio | Peak GiB, {small} | {large} |\n|{' --- |' * 6}")


def by_tokens(model: str, scratch: Path) -> None:
    def writing(name: str) -> list[object]:
        return ["--output", scratch / name, "--overwrite"]

    commands = {
        "inspect": [model, "--output", scratch / "report.html"],
        "rank": [model],
        "circuits": [model],
        "examples": [model, "--head=L2H1"],
        "window": [model, "--cache=50%", "--context=512", *writing("windowed")],
        "prune": [model, "--remove=25%", "--fit=quick", *writing("pruned")],
        "share": [model, "--kv-heads=1", "--fit=quick", *writing("shared")],
        "heal": [scratch / "shared", "--teacher", model, "--steps=4", *writing("healed")],
        "compare": [model, scratch / "shared"],
    }
    print_header(*(f"{count:,} tokens" for count in TOKENS))
    for name, arguments in commands.items():
        command = "manyheads", name, *arguments, "--data", TEXT, "--json"
        print_row(f"`{name}`", *(run_module(*command, "--tokens", count) for count in TOKENS))


def by_file(model: str, scratch: Path) -> None:
    print_header(*(f"{size:,} MB" for size in MEGABYTES))
    text, runs = TEXT.read_bytes(), []
    for size in MEGABYTES:
        with (scratch / "large.txt").open("wb") as file:
            file.writelines(text for _ in range(round(size * 10**6 / len(text))))
        runs.append(run_module("manyheads", "rank", model, "--data", scratch / "large.txt", "--json"))
    print_row("`rank`", *runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["tokens", "file"])
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-70m")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (by_tokens if arguments.what == "tokens" else by_file)(arguments.model, Path(scratch))


if __name__ == "__main__":
    main()
