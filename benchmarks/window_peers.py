"""Divergence against bytes, for `window` and its peers: `python -m benchmarks.window_peers MODEL FOLDER...`.

The folders are windowed checkpoints of MODEL, with bits or from `--bits 0`. Every cache is scored on the tokens that
`llama-perplexity -c 2048 --chunks 2` scores. llama.cpp must be on the PATH, and transformers' QuantizedCache needs
optimum-quanto. Points are kept in `--points`, so that an interrupted run goes on.
"""

import argparse
import copy
import json
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, QuantizedCache

import manyheads
from benchmarks.judging import CORPORA
from manyheads.models.discovery import find_layers
from manyheads.models.layers import plan_of
from manyheads.models.windows import rounding_of, set_keeps
from manyheads.plan import Keep
from manyheads.report.plots.cache_curve import cache_curve_plot

NOVEL = CORPORA / "books/pride_and_prejudice.txt"
CONTEXT, TEXTS, SCORED, STEP = 2048, 2, 1024, 16
LLAMA_CPP_SHARES = {"q8_0": 8.5 / 16, "q4_0": 4.5 / 16}
UNIFORM_WINDOW = 32


def predictions(model: Any, texts: torch.Tensor, new_cache: Callable[[], Any]) -> tuple[torch.Tensor, Any]:
    """The end of each text is read a few tokens at a time, so all that comes before is read from the cache."""
    rows = []
    for text in texts:
        held = model(text[None, :-SCORED], cache=new_cache(), use_cache=True, logits_to_keep=1).cache
        rows += [
            model(chunk[None], cache=held).logits[0].log_softmax(-1) for chunk in text[-SCORED:].split(STEP)
        ]
    return torch.cat(rows), held


def held_bytes(held: Any) -> float:
    """Floats count as 16 bits. A quantised tensor is a wrapper around its packed bytes and its scales."""
    waiting, sizes = tensors_in()(held), {}
    while waiting:
        tensor = waiting.pop()
        if hasattr(tensor, "__tensor_flatten__"):
            waiting += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            continue
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes() * (
            2 / tensor.element_size() if tensor.is_floating_point() else 1
        )
    return sum(sizes.values())


@cache
def tensors_in() -> Callable[[Any], list[torch.Tensor]]:
    judge = runpy.run_path(str(CORPORA.parent / "tools/abilities.py"))
    sys.modules["manyheads"] = manyheads  # which the judge hides from checkpoints
    return judge["tensors_in"]


def with_the_same_bits(model: Any, width: int) -> Any:
    """With the checkpoint's own tables, so that only the choice for each head is gone."""
    model = copy.deepcopy(model)
    for layer in find_layers(model):
        set_keeps(layer, [Keep(UNIFORM_WINDOW, (width, width))] * layer.kv_heads, rounding_of(layer))
    return model


def in_llama_cpp(name: str) -> dict[str, float]:
    """Each quantised cache's divergence from llama.cpp's own 16-bit one."""
    with tempfile.TemporaryDirectory() as scratch:
        manyheads.export(name, f"{scratch}/model.gguf", to="gguf")
        command = ["llama-perplexity", "-m", f"{scratch}/model.gguf", "-f", NOVEL, "-fa", "on"]
        command += ["-c", str(CONTEXT), "--chunks", str(TEXTS), "-t", str(torch.get_num_threads())]
        command += ["--kl-divergence-base", f"{scratch}/base"]
        run = partial(subprocess.run, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        run(command)
        printed = {
            kind: run([*command, "--kl-divergence", "-ctk", kind, "-ctv", kind]).stdout
            for kind in LLAMA_CPP_SHARES
        }
    return {kind: float(re.search(r"Mean\s+KLD:\s+([\d.]+)", text)[1]) for kind, text in printed.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the intact model")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--points", type=Path, default=Path("window_peers.json"))
    parser.add_argument("--figure", type=Path, default=Path("window_peers.png"))
    arguments = parser.parse_args()
    points = json.loads(arguments.points.read_text()) if arguments.points.exists() else {}

    def note(key: str, name: str, share: float, divergence: float) -> None:
        points[key] = {"name": name, "cache": share, "divergence": divergence}
        arguments.points.write_text(json.dumps(points, indent=1))

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(
        NOVEL.read_text(encoding="utf-8")[: 8 * TEXTS * CONTEXT], add_special_tokens=False
    ).input_ids
    texts = torch.tensor(ids[: TEXTS * CONTEXT]).view(TEXTS, CONTEXT)
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32, trust_remote_code=True)
    intact = load(arguments.model)
    truth = cache(partial(predictions, intact, texts, lambda: None))

    def score(key: str, name: str, model: Any, new_cache: Callable[[], Any] = lambda: None) -> None:
        if key not in points:
            (expected, whole), (found, held) = truth(), predictions(model, texts, new_cache)
            divergence = torch.nn.functional.kl_div(found, expected, log_target=True, reduction="batchmean")
            note(key, name, held_bytes(held) / held_bytes(whole), divergence.item())

    for folder in arguments.folders:
        model = load(folder)
        layers = find_layers(model)
        score(folder.name, "window" if plan_of(layers).has_bits else "window --bits 0", model)
        if all(map(rounding_of, layers)):
            for width in (1, 2, 3, 4):
                score(
                    f"{width} bits in every head",
                    "The same bits",
                    with_the_same_bits(model, width),
                )
    if "q4_0" not in points:
        for kind, divergence in in_llama_cpp(arguments.model).items():
            note(kind, "llama.cpp", LLAMA_CPP_SHARES[kind], divergence)
    for width in (4, 2):
        new_cache = partial(QuantizedCache, "quanto", intact.config, nbits=width)
        score(f"QuantizedCache, {width} bits", "QuantizedCache", intact, new_cache)

    print("| Cache | Bytes | Divergence |\n| --- | --- | --- |")
    for key, point in points.items():
        print(f"| {key} | {point['cache']:.1%} | {point['divergence']:.2g} |")
    cache_curve_plot(list(points.values()), CONTEXT).savefig(arguments.figure, dpi=200)


if __name__ == "__main__":
    main()
