"""Decoding with uneven groups, beside the next larger even shape: `python -m benchmarks.uneven_groups`."""

from contextlib import ExitStack

import manyheads
from benchmarks.sharing import print_speed
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # 30 layers of three groups of three heads
LAYERS = 30
# The heads that leave every layer, by the sizes of the groups that remain.
CASES = {"3, 3 and 2": (8,), "3, 2 and 1": (5, 7, 8), "3 and 2": (5, 6, 7, 8)}


def main() -> None:
    models = {"Intact": MODEL}
    for sizes, heads in (CASES | {"3 and 3, stock": (6, 7, 8)}).items():
        names = [f"L{layer}H{head}" for layer in range(LAYERS) for head in heads]
        pruned = manyheads.prune(MODEL, remove_heads=names, fit="none", tokens=256)
        models[f"Groups of {sizes}"] = pruned.model
    with ExitStack() as stack:
        subjects = {
            title: stack.enter_context(open_model(model, None, LoadOptions("cpu")))
            for title, model in models.items()
        }
        for batch in (1, 8):
            print_speed(subjects, batch)


if __name__ == "__main__":
    main()
