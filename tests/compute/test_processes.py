import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.tiny import prose, tiny_folder

SCRIPT = str(Path(__file__).with_name("every_verb.py"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_processes_split_the_work_and_get_one_processs_result(tmp_path):
    for family in ("llama", "bert"):
        tiny_folder(tmp_path / family, family)
    (tmp_path / "text.txt").write_text("".join(prose()))
    # --multi_gpu picks Accelerate's launcher of several processes, which then find only CPUs.
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--num_machines=1"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", "--gpu_ids=all"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    printed = {}
    for name, launcher in (("alone", []), ("launched", launch)):
        done = subprocess.run(
            [sys.executable, *launcher, SCRIPT, name],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        printed[name] = json.loads(done.stdout)

    assert printed["launched"]["after"]["perplexity"] == pytest.approx(
        printed["alone"]["after"]["perplexity"], rel=1e-3
    )
    assert printed["launched"]["windows"] == printed["alone"]["windows"]
    alone, launched = (json.loads((tmp_path / name / "results.json").read_text()) for name in printed)
    torch.testing.assert_close(launched["scores"], alone["scores"], rtol=1e-4, atol=1e-8)
    assert launched["rows"] < 0.7 * alone["rows"]
    for edit in ("pruned", "shared", "healed"):
        found, expected = (
            load_file(tmp_path / name / edit / "model.safetensors") for name in ("launched", "alone")
        )
        # Softmax ignores a key's bias, so its gradient is rounding noise, which Adam follows all the same.
        found, expected = (
            {name: each[name] for name in each if "key.bias" not in name} for each in (found, expected)
        )
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert not list(tmp_path.glob("launched/*.unfinished"))
