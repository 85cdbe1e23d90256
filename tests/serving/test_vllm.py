"""Checkpoints in the real vLLM, against the same ones in transformers."""

from contextlib import contextmanager

import pytest
import torch
from vllm import LLM, SamplingParams

from manyheads.plan import Keep
from manyheads.runtimes.vllm.plugin import SERVED

from support.tiny import VOCABULARY, tiny_model
from support.vllm_on_cpu import OPTIONS
from support.windowed import windowed

TOKENS = torch.randint(4, VOCABULARY, (1000,), generator=torch.Generator().manual_seed(0)).tolist()
LIMITS = {
    "max_model_len": 160,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 20,
}


@contextmanager
def serving(folder, **options):
    llm = LLM(str(folder), trust_remote_code=True, skip_tokenizer_init=True, **OPTIONS | LIMITS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def answers(llm, prompts, tokens=2):
    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, logprobs=20, ignore_eos=True, detokenize=False
    )
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


@torch.no_grad()
def error(results, model):
    """The largest mean error, of any answer, in the log-probabilities of the likeliest tokens."""
    errors = []
    for result in results:
        [answer] = result.outputs
        ids = torch.tensor([[*result.prompt_token_ids, *answer.token_ids[:-1]]])
        expected = model(ids).logits[0, -len(answer.token_ids) :].log_softmax(-1)
        steps = zip(expected, answer.logprobs, strict=True)
        errors.append(torch.stack([row[id] - got.logprob for row, top in steps for id, got in top.items()]))
    return max(own.abs().mean().item() for own in errors)


def assert_serves(results, model, control):
    assert error(results, model) < 1e-4
    assert error(results, control) > 0.01


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def held_blocks(llm):
    pool = scheduler_of(llm).kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


# Uneven heads, a layer without any, and every kind of KV head.
KEPT = ([0, 1, 3], [], [0, 1, 2, 3], [2])
KEEPS = ([Keep(3, (2, 3)), Keep(20)], [], [Keep(1, (5, 1)), Keep()], [Keep(9, (4, 4))])


def uneven(choose):
    return windowed(tiny_model("llama", num_hidden_layers=4, attention_bias=True), choose, KEPT)


@pytest.fixture(scope="module")
def models():
    """The control drops what the model rounds."""
    model = uneven(lambda layer: KEEPS[layer.index])
    return model, uneven(lambda layer: [Keep(keep.window) for keep in KEEPS[layer.index]])


@pytest.fixture(scope="module")
def llm(models, tmp_path_factory):
    with serving(saved(models[0], tmp_path_factory.mktemp("model")), num_gpu_blocks_override=48) as llm:
        yield llm


def test_a_prompt_in_chunks_and_then_its_cached_prefix(llm, models):
    cold = answers(llm, [TOKENS[:130]])
    hit = answers(llm, [TOKENS[:130] + TOKENS[:9]])
    assert [result.num_cached_tokens for result in cold + hit] == [0, 128]
    assert_serves(cold, *models)
    assert_serves(hit, *models)


def test_a_batch_in_which_one_prompt_reads_what_another_writes(llm, models):
    results = answers(llm, [TOKENS[200:235], TOKENS[200:240], TOKENS[5:8], TOKENS[300:370]])
    assert results[1].num_cached_tokens == 32
    assert_serves(results, *models)


def test_preempted_requests_go_on_as_they_would_have(llm, models, monkeypatch):
    scheduler, preempted = scheduler_of(llm), []
    preempt = scheduler._preempt_request
    monkeypatch.setattr(scheduler, "_preempt_request", lambda *a, **k: preempted.append(preempt(*a, **k)))
    results = answers(llm, [TOKENS[start : start + 30] for start in (400, 500, 600, 700)], tokens=21)
    assert preempted
    assert_serves(results, *models)
    assert held_blocks(llm) == 0


@pytest.mark.parametrize("family", SERVED)
def test_every_family(family, tmp_path):
    # Layers' own sliding windows are longer than ours, or nothing would be rounded.
    settings = {"sliding_window": 20} if getattr(tiny_model(family).config, "sliding_window", None) else {}
    model = windowed(tiny_model(family, **settings))
    with serving(saved(model, tmp_path)) as llm:
        assert_serves(answers(llm, [TOKENS[:70]]), model, tiny_model(family, **settings))
