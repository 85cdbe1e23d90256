"""Import this first, and vLLM's wheel for CUDA runs on a CPU. vLLM does not support that, so it is for tests only.

The scheduler, the cache managers and the model runner are those of a GPU, and their Triton kernels are interpreted.
"""

import os
from pathlib import Path

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    # For the processes that vLLM starts, which import the worker below.
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])),
)

OPTIONS = {
    "worker_cls": "support.vllm_worker.Worker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "gpu_memory_utilization": 0.05,
    "block_size": 16,
    "dtype": "float32",
}
