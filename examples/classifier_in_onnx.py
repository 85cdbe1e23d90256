"""From a CSV file to a smaller sentiment classifier in ONNX Runtime.

    python examples/classifier_in_onnx.py reviews.csv

The file has a column of text and one of labels, as a spreadsheet saves them. This needs the onnx extra.
"""

import json
import sys
from pathlib import Path

import onnxruntime
import transformers

import manyheads

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
[reviews] = map(Path, sys.argv[1:])

smaller = manyheads.prune(MODEL, remove="75%", fit="quick", data=reviews)
print(f"Accuracy on held-out rows: {smaller.before.accuracy:.1%} before, {smaller.after.accuracy:.1%} after")
folder = manyheads.export(smaller, "classifier-onnx", to="onnx", overwrite=True).path

# From here on, neither manyheads nor torch is needed.
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
labels = json.loads((folder / "config.json").read_text())["id2label"]
graph = onnxruntime.InferenceSession(folder / "model.onnx")

texts = ["A warm and funny film.", "Dull, slow and badly acted."]
tokens = tokenizer(texts, padding=True, return_tensors="np")
[logits] = graph.run(["logits"], dict(tokens))
for text, row in zip(texts, logits, strict=True):
    print(f"{labels[str(row.argmax())]}: {text}")
