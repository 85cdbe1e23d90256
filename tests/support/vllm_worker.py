"""vLLM's worker for a CPU, with what the wheel for CUDA lacks there."""

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.cpu_worker import CPUWorker

# The build for CPUs binds its memory to a NUMA node here.
_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")

# A stock model attends through vLLM's Triton kernels, which choose their tiles by the GPU.
register_backend(
    AttentionBackendEnum.CPU_ATTN, "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
)
torch.cuda.get_device_capability = lambda device=None: (9, 0)


class Worker(CPUWorker):
    pass
