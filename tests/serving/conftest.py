"""These tests run in the environment of `make test-vllm`. Anywhere else they are not collected."""

from importlib.util import find_spec

if find_spec("vllm"):
    import support.vllm_on_cpu  # noqa: F401, before anything imports vLLM or Triton
else:
    collect_ignore_glob = ["test_*.py"]
