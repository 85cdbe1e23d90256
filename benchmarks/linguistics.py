"""The best heads on a treebank and a coreference table: `python -m benchmarks.linguistics --treebank F --coref F`."""

import argparse
from pathlib import Path

import manyheads

RELATIONS = ("det", "obj", "nmod:poss", "case", "nsubj", "amod", "aux", "mark")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--treebank", type=Path)
    parser.add_argument("--coref", type=Path)
    arguments = parser.parse_args()
    census = manyheads.inspect(
        arguments.model, treebank=arguments.treebank, coref=arguments.coref, tokens=128
    )
    print("| Relation | Best head | Direction | Accuracy | Baseline | Count |\n" + "| --- " * 6 + "|")
    rows = [(name, best, best.direction) for name in RELATIONS if (best := census.syntax.get(name))]
    for name, best, direction in [*rows, ("coreference", census.coreference, "")]:
        if best:
            figures = f"{best.accuracy:.1%} | {best.baseline:.1%} | {best.count:,}"
            print(f"| {name} | {best.head} | {direction} | {figures} |")
    for role in ("syntactic", "coreference", "bracket", "name_mover"):
        print(f"\n{role}: {' '.join(census.with_role(role))}")
    print("", *census.notes, sep="\n")


if __name__ == "__main__":
    main()
