"""The figures of docs/importance.md: `python -m benchmarks.importance speed`, `agreement` or `scale`.

`speed` needs the `benchmark` extra.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.apart import run_module

CONTEXT = 128
RIVAL = "TransformerLens"


def ours(method: str, name: str, tokens: int) -> dict[str, Any]:
    """The clock covers the whole call on a loaded model, reading the text and the mean outputs included."""
    from transformers import AutoTokenizer

    import manyheads

    rank, model, tokenizer = (
        manyheads.rank,
        manyheads.load(name, device="cpu"),
        AutoTokenizer.from_pretrained(name),
    )
    rank(model, tokenizer=tokenizer, tokens=8)  # to warm up
    start = time.perf_counter()
    ranking = rank(model, tokenizer=tokenizer, method=method, tokens=tokens, context=CONTEXT)
    return {
        "seconds": time.perf_counter() - start,
        "scores": {head.id: head.importance for head in ranking.heads},
    }


def transformer_lens(name: str, tokens: int) -> dict[str, Any]:
    """One hook and one forward pass a head, on the same tokens and with the same divergence."""
    import torch
    from transformer_lens.model_bridge import TransformerBridge

    from manyheads.data.corpus import DataOptions, read_corpus
    from manyheads.loading.checkpoint import LoadOptions
    from manyheads.loading.opening import open_model

    with open_model(name, None, LoadOptions("cpu")) as hooked:
        examples = read_corpus(hooked, DataOptions(), tokens=tokens, context=CONTEXT).examples
    del hooked
    ids = torch.tensor([example.ids for example in examples])

    def ablate(z: Any, hook: Any, head: int, means: Any) -> Any:
        z[:, :, head] = means[head]
        return z

    with torch.no_grad():
        model = TransformerBridge.boot_transformers(name, device="cpu")
        model(ids[:1, :8])  # to warm up
        names = [f"blocks.{layer}.attn.hook_z" for layer in range(model.cfg.n_layers)]
        start = time.perf_counter()
        logits, cache = model.run_with_cache(ids, names_filter=names)
        means = {name: cache[name].mean((0, 1)) for name in names}
        expected = logits[:, :-1].log_softmax(-1)
        weights, scores = expected.exp(), {}
        for layer, hook_name in enumerate(names):
            for head in range(model.cfg.n_heads):
                logits = model.run_with_hooks(
                    ids, fwd_hooks=[(hook_name, partial(ablate, head=head, means=means[hook_name]))]
                )
                scores[f"L{layer}H{head}"] = (
                    (weights * (expected - logits[:, :-1].log_softmax(-1))).sum(-1).mean().item()
                )
    return {"seconds": time.perf_counter() - start, "scores": scores}


def spearman(first: dict[str, float], second: dict[str, float]) -> float:
    from scipy.stats import spearmanr

    return spearmanr(list(first.values()), [second[head] for head in first]).statistic


def speed(name: str, tokens: int) -> None:
    settings = "benchmarks.importance", "speed", "--model", name, "--tokens", tokens, "--contender"
    runs = {contender: run_module(*settings, contender) for contender in (RIVAL, "ablation", "fisher")}
    print("| Method | Seconds | Times faster | Peak GiB | Spearman with the sweep |\n" + "| --- " * 5 + "|")
    sweep = runs[RIVAL].answer
    for contender, run in runs.items():
        seconds, agreeing = run.answer["seconds"], spearman(run.answer["scores"], sweep["scores"])
        print(
            f"| {contender} | {seconds:.2f} | {sweep['seconds'] / seconds:.2f} | {run.gibibytes:.2f} | {agreeing:.3f} |"
        )


def agreement(name: str, tokens: int, data: Path | None) -> None:
    import manyheads

    def scores(method: str, seed: int = 0) -> dict[str, float]:
        ranking = manyheads.rank(name, method=method, data=data, tokens=tokens, seed=seed)
        return {head.id: head.importance for head in ranking.heads}

    exact = scores("ablation")
    print("| Method | Seed | Spearman with `ablation` |\n" + "| --- " * 3 + "|")
    for method, seed in [*(("fisher", seed) for seed in range(4)), ("michel", 0), ("lrp", 0), ("ov-norm", 0)]:
        print(f"| `{method}` | {seed} | {spearman(scores(method, seed), exact):.3f} |", flush=True)


def scale(name: str, tokens: int, data: Path | None) -> None:
    """The ten heads that `fisher` ranks first, each against a real ablation on the same tokens."""
    from manyheads.analysis.importance.ranker import Ranker
    from manyheads.data.corpus import DataOptions, read_corpus
    from manyheads.loading.checkpoint import LoadOptions
    from manyheads.loading.opening import open_model
    from manyheads.models.hooks.sites import ablated

    with open_model(name, None, LoadOptions()) as hooked:
        ranker = Ranker(
            hooked, read_corpus(hooked, DataOptions(data), tokens=tokens, context=CONTEXT).examples, 0
        )
        task, estimates, means = ranker.task, ranker.scores("fisher"), ranker.replacements()
        totals = dict.fromkeys(sorted(estimates, key=estimates.__getitem__, reverse=True)[:10], 0.0)
        predictions = 0
        for batch in ranker.batches:
            intact = task.outputs(batch)
            predictions += len(intact)
            for head in totals:
                with ablated(hooked.layers, [head], means):
                    totals[head] += task.distribution.divergence(intact, task.outputs(batch)).sum().item()
    print("| Head | `fisher` | `ablation` | Ratio |\n" + "| --- " * 4 + "|")
    for head, total in totals.items():
        exact = total / predictions
        print(f"| {head} | {estimates[head]:.3f} | {exact:.3f} | {estimates[head] / exact:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", choices=["speed", "agreement", "scale"])
    parser.add_argument("--model", help="by default GPT-2, and DistilGPT2 for agreement")
    parser.add_argument(
        "--tokens", type=int, help="by default 256 for speed, 1,024 for agreement and 2,048 for scale"
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        measure = transformer_lens if arguments.contender == RIVAL else partial(ours, arguments.contender)
        print(json.dumps(measure(arguments.model, arguments.tokens)))
    elif arguments.figures == "speed":
        speed(arguments.model or "openai-community/gpt2", arguments.tokens or 256)
    elif arguments.figures == "scale":
        scale(arguments.model or "openai-community/gpt2", arguments.tokens or 2048, arguments.data)
    else:
        agreement(arguments.model or "distilbert/distilgpt2", arguments.tokens or 1024, arguments.data)


if __name__ == "__main__":
    main()
