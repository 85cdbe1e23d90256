"""ONNX's figures in docs/export.md: `python -m benchmarks.export_onnx INTACT PRUNED`, for two text classifiers.

MANYHEADS_TEST_DATA names the folder of corpora. `--folder` keeps the graphs, or uses those that are already there.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path
from statistics import median

import onnxruntime
import torch
import transformers

import manyheads
from benchmarks.judging import CORPORA, print_rows

CHECKED_BATCHES = (1, 5, 16)
TIMED_SHAPES = ((1, 128), (8, 128))


def open_graph(folder: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # The sessions take turns, and an idle one must not keep a core busy.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


def run(session: onnxruntime.InferenceSession, batch: transformers.BatchEncoding) -> torch.Tensor:
    feed = {entry.name: batch[entry.name].numpy() for entry in session.get_inputs()}
    return torch.tensor(session.run(["logits"], feed)[0])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=2)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    with (CORPORA / "sst2/dev.tsv").open(encoding="utf-8") as table:
        sentences = [row["sentence"] for row in csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.models[0], trust_remote_code=True)

    rows, sessions = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            folder = Path(arguments.folder or scratch, f"{Path(name).name}-onnx")
            if not folder.exists():
                print(manyheads.export(name, folder, to="onnx").to_dict())
            sessions[name] = open_graph(folder)
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, trust_remote_code=True
            )
            batches = [
                tokenizer(
                    sentences[size : 2 * size], padding=True, return_tensors="pt", return_token_type_ids=False
                )
                for size in CHECKED_BATCHES
            ]
            errors = [
                (run(sessions[name], batch) - model(**batch).logits).abs().max().item() for batch in batches
            ]
            size = (folder / "model.onnx").stat().st_size
            rows[name] = {"file, MiB": size / 2**20, "largest difference, millionths": 1e6 * max(errors)}

    for size, length in TIMED_SHAPES:
        texts = [" ".join(sentences[20 * row : 20 * row + 20]) for row in range(size)]
        batch = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt")
        seconds: dict[str, list[float]] = {name: [] for name in sessions}
        # The models run in turns, so that the machine's drift hits both alike.
        for _ in range(arguments.repeats):
            for name, session in sessions.items():
                start = time.perf_counter()
                run(session, batch)
                seconds[name].append(time.perf_counter() - start)
        for name in sessions:
            rows[name][f"{size} x {length} tokens, ms"] = 1000 * median(seconds[name])
    print_rows("ONNX Runtime", dict(zip(["Intact", "Pruned"], rows.values(), strict=True)))


if __name__ == "__main__":
    main()
