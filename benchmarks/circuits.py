"""All composition scores beside TransformerLens, and the whole command's memory: `python -m benchmarks.circuits`.

It needs the `benchmark` extra, and about 11 GiB for TransformerLens.
"""

import argparse
import json
import time

from benchmarks.apart import run_module


def ours(name: str) -> dict[str, float]:
    from manyheads.analysis.circuits.composition import LayerFactors, composition
    from manyheads.analysis.circuits.maps import layer_maps
    from manyheads.loading.checkpoint import LoadOptions
    from manyheads.loading.opening import open_model
    from manyheads.models.weights.norms import Streams

    with open_model(name, None, LoadOptions("cpu")) as hooked:
        start = time.perf_counter()
        streams = Streams(hooked)
        scores = composition(
            streams, [LayerFactors.of(each, layer_maps(hooked, streams, each)) for each in hooked.layers]
        )
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "sum": sum(port.nansum().item() for port in scores.values())}


def transformer_lens(name: str) -> dict[str, float]:
    """Its clock starts after it has folded the norms; ours includes that."""
    import torch
    from transformer_lens.model_bridge import TransformerBridge

    with torch.no_grad():
        model = TransformerBridge.boot_transformers(name, device="cpu")
        model.enable_compatibility_mode()
        start = time.perf_counter()
        total = sum(model.all_composition_scores(mode).scores.sum().item() for mode in "QKV")
    return {"seconds": time.perf_counter() - start, "sum": total}


CONTENDERS = {"TransformerLens": transformer_lens, "manyheads": ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument(
        "--also", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], help="whole commands"
    )
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        print(json.dumps(CONTENDERS[arguments.contender](arguments.model)))
        return
    print("| Work | Seconds | Times faster | Peak GiB | Sum of scores |\n" + "| --- " * 5 + "|")
    runs = {
        name: run_module("benchmarks.circuits", "--model", arguments.model, "--contender", name)
        for name in CONTENDERS
    }
    for name, run in runs.items():
        seconds = run.answer["seconds"]
        ratio = runs["TransformerLens"].answer["seconds"] / seconds
        figures = f"{seconds:.2f} | {ratio:.1f} | {run.gibibytes:.2f} | {run.answer['sum']:.2f}"
        print(f"| All composition scores, {name} | {figures} |")
    for model in (arguments.model, *arguments.also):
        run = run_module("manyheads", "circuits", model, "--device", "cpu", "--json")
        print(f"| `manyheads circuits {model}` | {run.seconds:.1f} | | {run.gibibytes:.2f} | |", flush=True)


if __name__ == "__main__":
    main()
