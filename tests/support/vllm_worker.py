"""vLLM's worker for a CPU, with what the wheel for CUDA lacks there."""

import torch
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import logprob

# The build for CPUs binds its memory to a NUMA node here.
_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")

# A stock model attends through vLLM's Triton kernels, which choose their tiles by the GPU.
register_backend(
    AttentionBackendEnum.CPU_ATTN, "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
)
torch.cuda.get_device_capability = lambda device=None: (9, 0)

# Interpreted, this kernel takes far longer over a real vocabulary than the model does.
logprob.compute_token_logprobs = lambda logits, ids: logits.float().log_softmax(-1).gather(1, ids.long())


def _plain_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, *_, **__):
    gate, up = torch.einsum("tkid,td->tki", w1[topk_ids], hidden_states).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    output.copy_(torch.einsum("tkdi,tki,tk->td", w2[topk_ids], inner, topk_weights))


# The experts' kernels, too, are only in the build for CPUs.
CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
CPUUnquantizedExperts.apply = _plain_experts


class Worker(CPUWorker):
    pass
