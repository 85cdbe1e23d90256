"""Windowed checkpoints in vLLM, on a CPU: `PYTHONPATH=tests .venv-vllm/bin/python -m benchmarks.serving ...`.

divergence INTACT WINDOWED  starts `vllm serve`, and compares its predictions with those of transformers
requests MODEL...           counts the requests of 8,000 tokens that vLLM's scheduler runs at once in one pool

`make test-vllm` makes that environment.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from support.vllm_on_cpu import OPTIONS  # isort: skip, since it must come before vLLM

import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.judging import CORPORA
from manyheads.plan import Plan, read_record

NOVEL = CORPORA / "books/pride_and_prejudice.txt"
CONTEXT, SCORED, CHUNK, LIKELIEST = 2048, 1024, 512, 50
PROMPT, LONGEST, POOL_BYTES = 8000, 8192, 4 << 30


@contextmanager
def server(folder: str) -> Iterator[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "max_model_len": CONTEXT + 16}
    options |= {"max_num_batched_tokens": CHUNK, "max_logprobs": LIKELIEST, "kv_cache_memory_bytes": 1 << 28}
    command = [str(Path(sys.executable).with_name("vllm")), "serve", folder, "--trust-remote-code"]
    for name, value in options.items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command.append(value if isinstance(value, str) else json.dumps(value))
    process = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
    url = f"http://127.0.0.1:{port}"
    try:
        while process.poll() is None:
            with suppress(requests.ConnectionError):
                requests.get(f"{url}/health").raise_for_status()
                break
            time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def with_the_rest(likeliest: torch.Tensor) -> torch.Tensor:
    """The probabilities of some tokens, and then that of all others."""
    probabilities = likeliest.double().exp()
    return torch.cat([probabilities, (1 - probabilities.sum(-1, keepdim=True)).clamp(min=1e-7)], -1)


@torch.no_grad()
def divergence(intact: str, windowed: str) -> dict[str, Any]:
    """The server gives only its likeliest tokens, so all others count as one."""
    ids = AutoTokenizer.from_pretrained(intact)(NOVEL.read_text()[50_000:70_000]).input_ids[:CONTEXT]
    with server(windowed) as url:
        request = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": LIKELIEST}
        rows = requests.post(f"{url}/v1/completions", json=request).json()["choices"][0]["prompt_logprobs"]
        chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
        answer = requests.post(f"{url}/v1/chat/completions", json=chat | {"max_tokens": 8, "temperature": 0})
    ranked = [sorted(row.items(), key=lambda item: item[1]["rank"])[:LIKELIEST] for row in rows[-SCORED:]]
    tokens = torch.tensor([[int(token) for token, _ in row] for row in ranked])
    served = with_the_rest(torch.tensor([[entry["logprob"] for _, entry in row] for row in ranked]))
    result = {"answer": answer.json()["choices"][0]["message"]["content"]}
    for name, source in {"from_transformers": windowed, "from_intact": intact}.items():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, trust_remote_code=True)
        logits = model(torch.tensor([ids[:-1]]), logits_to_keep=SCORED).logits[0]
        expected = with_the_rest(logits.log_softmax(-1).gather(1, tokens))
        result[name] = (expected * (expected / served).log()).sum(-1).mean().item()
    return result


def requests_at_once(model: str) -> dict[str, Any]:
    """The scheduler and its cache are vLLM's own. No model runs: every step is answered with a fixed token."""
    from vllm import LLM, SamplingParams
    from vllm.v1.outputs import ModelRunnerOutput

    limits = {"max_model_len": LONGEST, "max_num_batched_tokens": LONGEST, "max_num_seqs": 256}
    options = OPTIONS | limits | {"dtype": "bfloat16", "kv_cache_memory_bytes": POOL_BYTES}
    llm = LLM(model, trust_remote_code=True, load_format="dummy", skip_tokenizer_init=True, **options)
    engine = llm.llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    sampling = SamplingParams(max_tokens=LONGEST - PROMPT, ignore_eos=True, detokenize=False)
    for index in range(limits["max_num_seqs"]):
        engine.add_request(str(index), {"prompt_token_ids": [10 + index] * PROMPT}, sampling)
    most = 0
    for _ in range(LONGEST - PROMPT - 1):
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        has_read = [scheduler.requests[name].num_computed_tokens >= PROMPT for name in names]
        tokens = [[5] if is_done else [] for is_done in has_read]
        scheduler.update_from_output(step, ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens))
        most = max(most, sum(has_read))
    result = {"requests": most, "at_start_up": engine.vllm_config.cache_config.kv_cache_max_concurrency}
    if record := read_record(engine.model_config.hf_config):
        plan = Plan.from_record(record)
        whole = sum(4 * layer.d_head * layer.kv_heads * PROMPT for layer in plan.layers)
        result["cache_share"] = plan.cache_bytes(PROMPT) / whole
    engine.engine_core.shutdown()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["divergence", "requests"])
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    if arguments.case == "divergence":
        print(json.dumps(divergence(*arguments.models)))
        return
    for model in arguments.models:
        print(json.dumps({"model": model} | requests_at_once(model)), flush=True)


if __name__ == "__main__":
    main()
