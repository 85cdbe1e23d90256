"""The figures in docs/embeddings.md: `python -m benchmarks.embeddings MODEL FOLDER`, scored by sentence-transformers.

MANYHEADS_TEST_DATA names the folder of corpora. The pruned model is saved in FOLDER, or read from it if it is there.
Choose settings with `--validation`, which scores other sentences.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

import manyheads
from benchmarks.export_onnx import open_graph
from benchmarks.judging import CORPORA, print_rows

VALIDATION_PAIRS = 750  # the last of train.csv, which are never calibrated on
TIMED_SHAPES = ((32, 32), (8, 128))
REPEATS = 15


def read_pairs(name: str) -> list[dict[str, str]]:
    with (CORPORA / "sts" / name).open(encoding="utf-8") as table:
        return list(csv.DictReader(table))


def wikitext_sentences(name: str, count: int = 500) -> list[str]:
    text = (CORPORA / "wikitext2" / name).read_text(encoding="utf-8")
    sentences = [f"{part.strip()} ." for line in text.splitlines() for part in line.split(" . ")]
    whole = [sentence for sentence in sentences if len(sentence.split()) >= 8 and "=" not in sentence]
    return whole[:: len(whole) // count][:count]


def embedded(model: SentenceTransformer, texts: list[str]) -> torch.Tensor:
    return model.encode(texts, convert_to_tensor=True, normalize_embeddings=True)


def quality(models: dict[str, SentenceTransformer], *, validation: bool) -> dict[str, dict[str, float]]:
    pairs = read_pairs("train.csv")[-VALIDATION_PAIRS:] if validation else read_pairs("dev.csv")
    sentences = [pair[column] for column in ("sentence1", "sentence2") for pair in pairs]
    other_text = wikitext_sentences("valid.txt" if validation else "test.txt")
    vectors = {
        name: (embedded(model, sentences), embedded(model, other_text)) for name, model in models.items()
    }
    rows = {}
    for name, (own, other) in vectors.items():
        first, second = own.chunk(2)
        correlation = spearmanr((first * second).sum(1), [float(pair["score"]) for pair in pairs]).statistic
        rows[name] = {
            "Spearman, points": 100 * correlation,
            "cosine, STS": (own * vectors["Intact"][0]).sum(1).mean().item(),
            "cosine, WikiText": (other * vectors["Intact"][1]).sum(1).mean().item(),
        }
    return rows


@torch.no_grad()
def speed(models: dict[str, SentenceTransformer], scratch: Path) -> dict[str, dict[str, float]]:
    graphs = {}
    for name, model in models.items():
        manyheads.export(model, scratch / name, to="onnx")
        graphs[name] = open_graph(scratch / name)
    rows: dict[str, dict[str, float]] = {name: {} for name in models}
    for size, length in TIMED_SHAPES:
        ids = torch.randint(1000, 20000, (size, length))
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        runs: dict[tuple[str, str], Callable[[], object]] = {}
        for name, model in models.items():
            given = {entry.name: inputs[entry.name] for entry in graphs[name].get_inputs()}
            feed = {key: tensor.numpy() for key, tensor in given.items()}
            runs[name, "torch"] = partial(model, given)
            runs[name, "ONNX"] = partial(graphs[name].run, ["sentence_embedding"], feed)
        seconds: dict[tuple[str, str], list[float]] = {key: [] for key in runs}
        # They run in turns, so that the machine's drift hits all alike.
        for _ in range(REPEATS):
            for key, run in runs.items():
                start = time.perf_counter()
                run()
                seconds[key].append(time.perf_counter() - start)
        for (name, runtime), times in seconds.items():
            rows[name][f"{runtime}, {size} x {length}, ms"] = 1000 * median(times)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        pairs = read_pairs("train.csv")[:-VALIDATION_PAIRS]
        sentences = [pair[column] for pair in pairs for column in ("sentence1", "sentence2")]
        start = time.process_time()
        manyheads.prune(arguments.model, remove="75%", data=sentences).save(arguments.folder)
        print(f"Pruning took {time.process_time() - start:.0f} CPU-seconds.")
    models = {
        "Intact": SentenceTransformer(arguments.model),
        "Pruned": SentenceTransformer(str(arguments.folder), trust_remote_code=True),
    }
    if arguments.speed:
        with tempfile.TemporaryDirectory() as scratch:
            print_rows("Speed", speed(models, Path(scratch)))
    else:
        print_rows("Quality", quality(models, validation=arguments.validation))


if __name__ == "__main__":
    main()
