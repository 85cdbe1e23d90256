"""The figures of docs/sharing.md: `python -m benchmarks.sharing MODEL KV_HEADS [--fit quick] [--method mean]`.

MANYHEADS_TEST_DATA names the folder of corpora. Other flags go to `manyheads share`.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.apart import run_module
from benchmarks.judging import CORPORA
from benchmarks.pruning import CONTEXT, print_rows, scorer
from manyheads.models.loading import Loading
from manyheads.models.opening import opened


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("kv_heads")
    arguments, flags = parser.parse_known_args()
    calibration = "--data", CORPORA / "wikitext2/valid.txt", "--tokens", 16384, "--context", CONTEXT
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "shared"
        command = "share", arguments.model, "--kv-heads", arguments.kv_heads
        run = run_module("manyheads", *command, *calibration, *flags, "-o", folder, "--json")
        print(f"{run.seconds:.0f} s, {run.gibibytes:.2f} GiB\n")
        with (
            opened(arguments.model, None, Loading("cpu")) as intact,
            opened(folder, None, Loading("cpu")) as shared,
        ):
            score = scorer(intact, every_text=True)
            print_rows(
                arguments.model,
                {"Intact": score(intact.model), f"{arguments.kv_heads} KV heads": score(shared.model)},
            )


if __name__ == "__main__":
    main()
