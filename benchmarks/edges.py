"""Circuits and hooks: `python -m benchmarks.edges speed`, or `python -m benchmarks.edges circuit TASK`.

`speed` times one scoring of all edges beside a forward pass and TransformerLens, and the capture of one head. It needs
the `benchmark` extra. `circuit` finds a task's circuit, and compares its heads with those published for GPT-2.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import nullcontext

from benchmarks import tasks
from benchmarks.apart import run_module


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ours(name: str, count: int) -> dict[str, float]:
    """The clock covers the clean and the corrupted run, and all five gradient steps."""
    from manyheads.analysis.tracing.circuit import score_edges
    from manyheads.analysis.tracing.edges import Graph
    from manyheads.analysis.tracing.runs import Runs
    from manyheads.data.prompts import tokenize_prompts
    from manyheads.data.tokenizing import Tokenizing
    from manyheads.files.text.prompts import read_prompts
    from manyheads.loading.checkpoint import LoadOptions
    from manyheads.loading.opening import open_model
    from manyheads.models.hooks.graph import Decoder

    with open_model(name, None, LoadOptions("cpu", "fp32")) as hooked:
        prompts, _ = tokenize_prompts(Tokenizing(hooked), read_prompts(tasks.ioi(count)))
        graph = Graph(Decoder(hooked, "the benchmark"))
        scoring = seconds(
            lambda: score_edges(graph, Runs(graph.decoder, prompts, None, graph.bytes_per_token))
        )
        batches = hooked.batches(sorted((prompt.example for prompt in prompts), key=len))
        forward = min(seconds(lambda: [hooked.outputs(batch).shape for batch in batches]) for _ in range(2))
    return {"seconds": scoring, "forward": forward}


def transformer_lens(name: str, count: int) -> dict[str, float]:
    """Its edge attribution takes one gradient step, and one prompt at a time."""
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    model = TransformerBridge.boot_transformers(name, device="cpu").eval()

    def score(row: dict) -> None:
        answer, wrong = model.to_single_token(row["answer"]), model.to_single_token(row["wrong"])
        attribution_patch(
            model,
            model.to_tokens(row["prompt"]),
            model.to_tokens(row["corrupt"]),
            lambda logits: logits[0, -1, answer] - logits[0, -1, wrong],
            EdgeAttributionConfig(granularity="edge"),
        )

    return {"seconds": seconds(lambda: [score(row) for row in tasks.ioi(count)])}


def capture_cost(name: str, tokens: int) -> dict[str, float]:
    """The fastest of five passes each, taken in turn."""
    import torch

    import manyheads

    model = manyheads.load(name, device="cpu", dtype="fp32")
    ids = torch.randint(1000, (1, tokens), generator=torch.Generator().manual_seed(0))

    def run(captured: bool) -> None:
        with torch.no_grad(), manyheads.capture(model, ["L5H5"]) if captured else nullcontext():
            model(ids)

    rounds = [(seconds(lambda: run(False)), seconds(lambda: run(True))) for _ in range(5)]
    return {"plain": min(plain for plain, _ in rounds), "captured": min(captured for _, captured in rounds)}


CONTENDERS = {"manyheads": ours, "TransformerLens": transformer_lens, "capture": capture_cost}


def speed(arguments: argparse.Namespace) -> None:
    def run(contender: str, size: int):
        return run_module("benchmarks.edges", "contender", contender, size, "--model", arguments.model)

    own = run("manyheads", arguments.prompts)
    forward = own.answer["forward"]
    rows = {"manyheads": (own.answer["seconds"], own.gibibytes)}
    if arguments.peer_prompts:
        peer = run("TransformerLens", arguments.peer_prompts)
        scaled = peer.answer["seconds"] * arguments.prompts / arguments.peer_prompts
        rows[f"TransformerLens, scaled up from {arguments.peer_prompts} prompts"] = scaled, peer.gibibytes
    print(
        f"| All edges on {arguments.prompts} prompts | Seconds | Forward passes | Peak GiB |\n"
        + "| --- " * 4
        + "|"
    )
    for label, (taken, gibibytes) in rows.items():
        print(f"| {label} | {taken:.1f} | {taken / forward:.1f} | {gibibytes:.2f} |")
    cost = run("capture", arguments.tokens).answer
    extra = cost["captured"] / cost["plain"] - 1
    print(
        f"\nCapturing one head at all five sites adds {extra:.1%} to a pass over {arguments.tokens} tokens."
    )


def circuit(arguments: argparse.Namespace) -> None:
    import manyheads
    from manyheads.heads import parse_heads

    rows = tasks.TASKS[arguments.task](arguments.prompts)
    found = manyheads.trace(
        arguments.model, prompts=rows, keep_edges=arguments.keep_edges, patching=False
    ).circuit
    for point in found.curve:
        print(f"{point.edges:,} edges: faithfulness {point.faithfulness:.3f} ± {point.error:.3f}")
    print(f"CMD {found.cmd:.3f}")
    published = {str(head) for head in parse_heads(tasks.PUBLISHED_HEADS[arguments.task])}
    print(f"{len(found.heads)} heads. The 30 strongest:", *found.heads[:30])
    print(
        f"Of the {len(published)} published for GPT-2, {len(published & set(found.heads))} are in the circuit, "
        f"and {len(published & set(found.heads[:30]))} among those 30."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    timing, finding, contender = (commands.add_parser(name) for name in ("speed", "circuit", "contender"))
    for command in (timing, finding, contender):
        command.add_argument("--model", default="openai-community/gpt2")
    for command in (timing, finding):
        command.add_argument("--prompts", type=int, default=64)
    timing.add_argument("--peer-prompts", type=int, default=2, help="0 leaves TransformerLens out")
    timing.add_argument("--tokens", type=int, default=512, help="for the capture")
    timing.set_defaults(run=speed)
    finding.add_argument("task", choices=tasks.TASKS)
    finding.add_argument("--keep-edges", type=int, default=1000)
    finding.set_defaults(run=circuit)
    contender.add_argument("name", choices=CONTENDERS)
    contender.add_argument("size", type=int)
    contender.set_defaults(
        run=lambda given: print(json.dumps(CONTENDERS[given.name](given.model, given.size)))
    )
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
