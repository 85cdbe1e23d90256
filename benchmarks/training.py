"""The figures of docs/training.md: `python -m benchmarks.training [induction] [lookup] [text --data FILE]`."""

import argparse
import time
from pathlib import Path

import torch

from manyheads.api.train import train
from manyheads.report.summaries.train import training_table
from manyheads.training.tasks import lookup_data


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def induction(seeds: int, steps: int | None) -> None:
    rows = []
    for layers in (2, 1):
        for seed in range(seeds):
            start = time.process_time()
            (run,) = train("induction", layers=layers, seed=seed, steps=steps).runs
            seconds = time.process_time() - start
            best = max(row["induction"] for row in run.history)
            reached = next((row["step"] for row in run.history if row["induction"] >= 0.9), None)
            in_context = run.history[-1]["in_context"]
            cells = layers, seed, f"{best:.3f}", run.jump, run.in_context_jump, reached, f"{in_context:.2f}"
            rows.append([*map(str, cells), f"{seconds:.0f}"])
    header = ["Layers", "Seed", "Best induction", "Jump", "In-context jump", "At 0.9", "In-context", "CPU s"]
    print_table(header, rows)


def compare(task: str, **settings: object) -> None:
    start = time.process_time()
    training = train(task, **settings)
    print(
        f"{training._title()}; {(time.process_time() - start) / len(training.runs):.0f} CPU seconds a run\n"
    )
    print_table(*training_table(task, training.runs))


def one_heads_weights(seeds: int, steps: int | None) -> None:
    """How a lone head divides its attention between the two facts that a question asks for."""
    training_data = lookup_data()
    ids, rows = training_data.held_out.ids, []
    for run in train("lookup", shapes=1, seeds=seeds, steps=steps).runs:
        run.model.set_attn_implementation("eager")
        patterns = run.model(ids, output_attentions=True).attentions[0][:, 0].detach()
        weights = []
        for pattern, row in zip(patterns, ids.tolist(), strict=True):
            words = training_data.tokenizer.convert_ids_to_tokens(row)
            index_of = {word[0]: index for index, word in enumerate(words) if "=" in word}
            asked = [(index, word) for index, word in enumerate(words) if word.endswith("?")]
            weights += [pattern[index, [index_of[key] for key in word[:2]]] for index, word in asked]
        lighter, heavier = torch.stack(weights).sort(1).values.mean(0).tolist()
        rows.append([str(run.seed), f"{heavier:.2f}", f"{lighter:.2f}"])
    print_table(["Seed", "Weight on the heavier fact", "On the lighter"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["induction", "lookup"])
    parser.add_argument("--data", type=Path, help="the text for the task text")
    parser.add_argument("--seeds", type=int, help="by default 8 for induction and 3 for the others")
    parser.add_argument("--steps", type=int, help="in place of each task's own, for a quick try")
    arguments = parser.parse_args()
    seeds, steps = arguments.seeds or 3, arguments.steps
    for task in arguments.tasks:
        if task == "induction":
            induction(arguments.seeds or 8, steps)
        elif task == "lookup":
            compare(task, shapes="1,2,4,8,16,4:1", seeds=seeds, steps=steps)
            compare(task, shapes="1,16", seeds=seeds, steps=steps or 3000)
            one_heads_weights(seeds, steps)
        else:
            compare(task, shapes="1,4,16,4:1", data=arguments.data, seeds=seeds, steps=steps)


if __name__ == "__main__":
    main()
