"""What holds without vLLM. `make test-vllm` runs the plug-in itself."""

import subprocess
import sys

import pytest

from manyheads.errors import ManyheadsError
from manyheads.runtimes.vllm import plugin
from manyheads.runtimes.vllm.runtime import Vllm


def test_registering_imports_neither_torch_nor_the_model():
    script = """if True:
        import sys, types
        registered = {}
        registry = types.SimpleNamespace(register_model=registered.__setitem__)
        sys.modules["vllm"] = types.SimpleNamespace(ModelRegistry=registry)
        from manyheads.runtimes.vllm.plugin import register
        register()
        assert isinstance(registered["ManyheadsLlamaForCausalLM"], str)
        assert not {"torch", "transformers"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("installed", ["0.35.2", "0.37.0", "0.360.0"])
def test_another_minor_version_is_refused_by_name(monkeypatch, installed):
    monkeypatch.setattr(plugin, "version", lambda name: installed)
    with pytest.raises(ManyheadsError, match=f"this is vLLM {installed}"):
        plugin.require_version()


def test_a_bundled_checkpoint_is_served_with_its_code_and_its_own_cache():
    vllm = Vllm()
    [cache] = vllm.cache_types_for({"model_type": "manyheads_llama"})
    assert vllm.serve_command("m", 100, 2, cache).endswith("--trust-remote-code")
    assert len(vllm.cache_types_for({"model_type": "llama"})) == 2
