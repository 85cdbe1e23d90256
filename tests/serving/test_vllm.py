"""Checkpoints in the real vLLM, against the same ones in transformers."""

import copy
import json
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationMode
from vllm.distributed import destroy_model_parallel
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

import manyheads
from manyheads.data.probes.recall import RecallDocument
from manyheads.data.prose import built_in_prose
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.edit.windowing.tables import fit_tables
from manyheads.edit.working_copy import working_copy
from manyheads.errors import ManyheadsError
from manyheads.loading.checkpoint import LoadOptions
from manyheads.modeling.pages import PagedLayer
from manyheads.models.weights.views import read_weights, write_weights
from manyheads.models.windows import set_keeps
from manyheads.plan import Keep, Plan
from manyheads.runtimes.vllm.model import ManyheadsForCausalLM
from manyheads.runtimes.vllm.plugin import SERVED

from support.tiny import VOCABULARY, shaken, tiny_model, tiny_multimodal_gemma, tiny_tokenizer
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
    destroy_model_parallel()  # an earlier model's groups of processes may have none for experts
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


def stock_of(family):
    if family == "gemma3":
        return shaken(tiny_multimodal_gemma)
    # Layers' own sliding windows must be longer than ours, or nothing would be rounded.
    slides = getattr(tiny_model(family).config, "sliding_window", None)
    return tiny_model(family, **{"sliding_window": 20} if slides else {})


@pytest.mark.parametrize("family", SERVED)
def test_every_family(family, tmp_path):
    # OLMo's norms across all heads allow no pruning.
    kept = None if family.startswith("olmo") else [[0, 2, 3], [0, 1, 2, 3]]
    model = windowed(stock_of(family), kept=kept)
    control = (
        windowed(stock_of(family), lambda layer: [Keep()] * layer.kv_heads, kept)
        if kept
        else stock_of(family)
    )
    with serving(saved(model, tmp_path)) as llm:
        assert_serves(answers(llm, [TOKENS[:60]], tokens=1), model, control)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "qwen3_moe"])
def test_a_compiled_model_serves_steps_of_any_size(family, tmp_path, monkeypatch):
    """As on a GPU by default, the model is traced once and cut at each attention. The pieces then run as traced."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    check = type(current_platform).check_and_update_config

    def as_on_a_gpu(config):
        check(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.backend = "eager"
        config.compilation_config.compile_sizes = []
        config.kernel_config.enable_jit_warmup = False  # of the sampler's kernels, which need a GPU

    monkeypatch.setattr(type(current_platform), "check_and_update_config", staticmethod(as_on_a_gpu))
    kept = [[0, 2, 3], [], [0, 1, 2, 3]]
    model = windowed(tiny_model(family, num_hidden_layers=3), kept=kept)
    control = windowed(tiny_model(family, num_hidden_layers=3), lambda layer: [Keep()] * layer.kv_heads, kept)
    pieces = compilation_counter.num_piecewise_graphs_seen
    with serving(saved(model, tmp_path / "model"), enforce_eager=False) as llm:
        assert_serves(answers(llm, [TOKENS[:60], TOKENS[100:105]], tokens=3), model, control)
    assert compilation_counter.num_piecewise_graphs_seen - pieces == 5


def test_a_cuda_graph_could_replay_one_decoding_step_for_the_next(models, tmp_path, monkeypatch):
    """A graph keeps the addresses and sizes that it was captured with, also when other requests take those places."""
    launches, attend = [], PagedLayer.attend

    def recorded(self, query, output, batch):
        if batch.is_decoding and len(batch.lengths) == 2:
            tensors = batch.pool, *batch.tables, batch.starts, batch.ends, batch.lengths
            launches.append(tuple((each.data_ptr(), each.shape, each.stride()) for each in tensors))
        attend(self, query, output, batch)

    monkeypatch.setattr(PagedLayer, "attend", recorded)
    with serving(saved(models[0], tmp_path)) as llm:
        answers(llm, [TOKENS[800:814], TOKENS[820:830]], tokens=4)
        answers(llm, [TOKENS[840:847], TOKENS[860:895]], tokens=4)
    assert len(launches) == 2 * 3 * 3  # the rounds, their steps, and the layers that have heads
    assert len(set(launches)) == 1


@pytest.mark.hub
@torch.no_grad()
def test_a_real_model_with_bits_and_uneven_heads(tmp_path):
    """Rounding magnifies float noise in a deep model, so the yardstick is how far the bits themselves move it."""
    name, keeps = "HuggingFaceTB/SmolLM2-135M-Instruct", [Keep(8, (3, 2)), Keep(16, (2, 2)), Keep(24)]
    with working_copy(
        name, None, LoadOptions(dtype="fp32"), "window", inplace=False, needs_text=True
    ) as working:
        hooked = working.hooked
        ids = Tokenizing(hooked).token_ids("".join(record.text for record in built_in_prose())[:2000])[:140]
        write_weights(hooked.layers[20], read_weights(hooked.layers[20]).keeping([0, 3, 4, 6, 7, 8]))
        exact = copy.deepcopy(hooked.model)
        tables = fit_tables(hooked, [RecallDocument(ids, len(ids), [], [], [])], len(ids), WindowSettings())
        for layer in hooked.layers:
            set_keeps(layer, keeps, tables[layer])
        model, _ = working.finish({})
    with serving(saved(model, tmp_path), kv_cache_memory_bytes=1 << 25, max_num_batched_tokens=96) as llm:
        results = answers(llm, [ids], tokens=3)
    assert error(results, model.float()) < error(results, exact) / 4


def test_a_request_holds_about_what_its_plan_says(tmp_path):
    keeps = [Keep(8, (8, 8)), Keep(24, (8, 6))]
    model = windowed(tiny_model("llama", head_dim=32, max_position_embeddings=1024), lambda layer: keeps)
    with serving(saved(model, tmp_path), max_model_len=1024, max_num_batched_tokens=512) as llm:
        engine = llm.llm_engine
        engine.add_request(
            "long", {"prompt_token_ids": TOKENS}, SamplingParams(max_tokens=9, detokenize=False)
        )
        for _ in range(3):
            engine.step()
        page_bytes = scheduler_of(llm).kv_cache_config.kv_cache_groups[0].page_size_bytes
        held = held_blocks(llm) * page_bytes
    planned = Plan.from_record(model.config.manyheads).cache_bytes(1000, number_bytes=4)
    intact = 1000 * 2 * 2 * 2 * 32 * 4
    assert planned < held < 1.1 * planned < intact / 3


def test_the_kernels_read_vllms_pages(llm, models, monkeypatch):
    monkeypatch.setenv("MANYHEADS_INTERPRET_KERNELS", "1")
    monkeypatch.delattr(PagedLayer, "attend")
    with serving(llm.llm_engine.model_config.model) as interpreting:
        assert_serves(answers(interpreting, [TOKENS[:60], TOKENS[100:105]]), *models)


@pytest.mark.parametrize(("family", "kept"), [("llama", [[0, 1, 2, 3], [0, 1]]), ("phi3", None)])
def test_two_processes_share_the_heads(family, kept, tmp_path):
    """Llama's second layer has one KV head, which both must hold. Phi-3's single projection must be split."""
    model = windowed(tiny_model(family), kept=kept)
    with serving(saved(model, tmp_path), tensor_parallel_size=2) as llm:
        results = answers(llm, [TOKENS[:70], TOKENS[100:120]])
    assert_serves(
        results, model, windowed(tiny_model(family), lambda layer: [Keep(3)] * layer.kv_heads, kept)
    )


def test_a_layout_that_vllm_cannot_split_is_refused(tmp_path):
    folder = str(saved(windowed(tiny_model("gpt_neox")), tmp_path))
    arguments = EngineArgs(folder, trust_remote_code=True, tensor_parallel_size=2, **OPTIONS | LIMITS)
    with pytest.raises(ManyheadsError, match="cannot split this gpt_neox"):
        ManyheadsForCausalLM(vllm_config=arguments.create_engine_config())


def test_weights_in_fp8(tmp_path):
    model = windowed(tiny_model("llama"))
    weights = load_file(saved(model, tmp_path) / "model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scale = weight.detach().abs().amax(1, keepdim=True) / 448
            weights[name], weights[f"{name}_scale"] = (weight.detach() / scale).to(torch.float8_e4m3fn), scale
            weight.data = weights[name].float() * scale
    save_file(weights, tmp_path / "model.safetensors")
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": scheme},
        "ignore": ["lm_head"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with serving(tmp_path, linear_backend="torch") as llm:
        assert_serves(answers(llm, [TOKENS[:70]]), model, windowed(tiny_model("llama")))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3"])
def test_a_model_that_was_pruned_for_vllm_needs_no_plugin(family, tmp_path):
    shape = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8}
    stock = tiny_model(family, **shape)
    text = {"tokenizer": tiny_tokenizer(family), "tokens": 256}
    edited = manyheads.prune(stock, keep=8, for_runtime="vllm", fit="none", **text)
    edited.save(tmp_path / "pruned")
    with serving(tmp_path / "pruned") as llm:
        assert not llm.llm_engine.model_config.architecture.startswith("Manyheads")
        assert_serves(answers(llm, [TOKENS[:20]], tokens=1), edited.model, stock)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"block_size": 8}, "--block-size"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"tensor_parallel_size": 2}, "cannot split L0"),
    ],
)
def test_what_is_not_served_is_refused_by_name(llm, options, cause):
    folder = llm.llm_engine.model_config.model
    config = EngineArgs(folder, trust_remote_code=True, **OPTIONS | LIMITS | options).create_engine_config()
    with pytest.raises(ManyheadsError, match=cause):
        ManyheadsForCausalLM(vllm_config=config)


def test_without_the_plugin_a_checkpoint_does_not_start(tmp_path, monkeypatch):
    load_general_plugins()
    monkeypatch.delitem(ModelRegistry.models, "ManyheadsLlamaForCausalLM")
    with pytest.raises(ValueError, match="only through manyheads' plug-in"):
        serving(saved(windowed(tiny_model("llama")), tmp_path)).__enter__()


def test_a_checkpoint_without_its_tables_does_not_start(tmp_path):
    file = saved(windowed(tiny_model("llama")), tmp_path) / "model.safetensors"
    save_file({name: weight for name, weight in load_file(file).items() if "key_mean" not in name}, file)
    with pytest.raises(ManyheadsError, match=r"lack .*key_mean"):
        serving(tmp_path).__enter__()
