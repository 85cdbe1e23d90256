"""Other methods at an equal cache: `python -m benchmarks.window_peers MODEL FOLDER METHOD...`.

The judge, the text and the questions are those of `benchmarks.windows`. The presses need kvpress 0.5, in an
environment of its own with transformers below 5.3; manyheads need not be installed there.
"""

import argparse
import json
import os
import random
import runpy
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

TEST_DATA = Path(os.environ.get("MANYHEADS_TEST_DATA", "."))
WINDOW_METHODS = ("window", "random-heads", "one-window")
PRESSES = ("duo-attention", "streaming-llm", "kvzip")
DUO_KEPT = 128 + 256  # the first and the recent tokens that kvpress gives a streaming head


def cached_tokens(record: dict[str, Any], tokens: int) -> float:
    """What the checkpoint's mean KV head holds after reading `tokens`."""
    sizes = [tokens if window is None else record["sink_tokens"] + window for window in all_windows(record)]
    return fmean(min(size, tokens) for size in sizes)


def all_windows(record: dict[str, Any]) -> list[int | None]:
    layers = record["layers"].values()
    return [window for layer in layers for window in layer.get("windows", [None] * kv_heads(layer))]


def kv_heads(layer: dict[str, Any]) -> int:
    return len(set(layer["kv_of_head"]))


def with_windows(folder: Path, method: str, context: int) -> Any:
    """The checkpoint as it is, with its windows dealt out at random, or with one window for all heads."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    record = config.manyheads
    windows = all_windows(record)
    if method == "random-heads":
        random.Random(0).shuffle(windows)
    elif method == "one-window":
        windows = [round(cached_tokens(record, context)) - record["sink_tokens"]] * len(windows)
    for layer in record["layers"].values():
        layer["windows"] = [windows.pop(0) for _ in range(kv_heads(layer))]
    return AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, trust_remote_code=True
    )


class Pressed:
    """Stands in for the judge's model. The text is read under a press, and the questions go to the pressed cache."""

    def __init__(self, model: Any, method: str, record: dict[str, Any]) -> None:
        self.model = model
        self.method = method
        self.record = record
        self.tokens_read = 0

    def __call__(self, ids: torch.Tensor, past_key_values: Any = None, **options: Any) -> Any:
        if past_key_values is not None:
            # A press that shortens the cache leaves the kept keys at their old positions.
            positions = self.tokens_read + torch.arange(ids.shape[1])[None]
            return self.model(ids, past_key_values=past_key_values, position_ids=positions)
        self.tokens_read = ids.shape[1]
        with self._press()(self.model):
            return self.model(input_ids=ids, past_key_values=DynamicCache(), **options)

    def _press(self) -> Any:
        import kvpress

        dropped = 1 - cached_tokens(self.record, self.tokens_read) / self.tokens_read
        if self.method == "streaming-llm":
            return kvpress.StreamingLLMPress(compression_ratio=dropped)
        if self.method == "kvzip":
            return kvpress.KVzipPress(compression_ratio=dropped)
        # Trained patterns exist for a few large models only. For others kvpress scores heads on BookSum chapters,
        # and here it gets the calibration text instead.
        kvpress.presses.duo_attention_press.load_dataset = _calibration_chapters
        streaming = dropped / (1 - DUO_KEPT / self.tokens_read)
        return kvpress.DuoAttentionPress(head_compression_ratio=streaming, on_the_fly_scoring=True)


def _calibration_chapters(*_: Any, **__: Any) -> Any:
    import pandas as pd

    text = (TEST_DATA / "data/wikitext2/valid.txt").read_text(encoding="utf-8")
    length = 1300  # characters. Fifty such chapters are about as many tokens as `window` calibrates on.
    chapters = [text[start : start + length] for start in range(0, len(text) - length, length)]
    return SimpleNamespace(to_pandas=lambda: pd.DataFrame({"chapter": chapters}))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the intact model")
    parser.add_argument("folder", type=Path, help="its windowed checkpoint")
    parser.add_argument("methods", nargs="+", choices=WINDOW_METHODS + PRESSES)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=8, help="the number of texts")
    arguments = parser.parse_args()
    tool = runpy.run_path(str(TEST_DATA / "tools/abilities.py"))
    record = json.loads((arguments.folder / "config.json").read_text(encoding="utf-8"))["manyheads"]
    settings = {
        "text": tool["NOVEL"],
        "needle": "The secret code for {} is",
        "seed": 0,
        "trust_remote_code": False,
    }

    for method in arguments.methods:
        judge = tool["Judge"](argparse.Namespace(**vars(arguments), **settings))
        if method in PRESSES:
            judge.model = Pressed(judge.model, method, record)
        else:
            judge.model = with_windows(arguments.folder, method, arguments.context)
        # The judge first draws its texts for perplexity. Drawing them too leaves the same questions.
        for _ in range(arguments.windows):
            judge.passage(arguments.context)
        needles, quoting, _ = zip(*(judge.recall() for _ in range(arguments.windows)), strict=True)
        print(
            json.dumps({"method": method, "needles": fmean(needles), "quoting": fmean(quoting)}), flush=True
        )


if __name__ == "__main__":
    main()
