import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from support.tiny import tiny_folder

ROOT = Path(__file__).parents[2]


def test_lm_eval_can_be_installed_beside_it():
    """Its tables need mbstrdecoder, which takes no chardet from 7 on."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [chardet] = [each for each in map(Requirement, dependencies) if each.name == "chardet"]
    assert "6.0.0" in chardet.specifier


def test_without_a_compiler_the_wheel_is_pure_python(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("-py3-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]


def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    sources = {
        path.relative_to(ROOT / "src").as_posix()
        for path in (ROOT / "src/manyheads").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == sources

    home = tmp_path / "venv"
    venv.create(home)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python, manyheads = home / "bin/python", home / "bin/manyheads"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    # It borrows this environment's dependencies. A plain path does not bring the editable install along.
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import manyheads; print(manyheads.__file__)").startswith(str(packages))

    tiny_folder(tmp_path / "model", "gpt2")
    run(manyheads, "inspect", "model", "--tokens=64")
    assert "DecompressionStream" in (tmp_path / "report.html").read_text()
    pruned = run(
        manyheads, "prune", "model", "--keep=5", "--fit=quick", "--tokens=128", "-o", "out", "--json"
    )
    assert json.loads(pruned)["format"] == "bundled"
    assert (tmp_path / "out/modeling_manyheads.py").exists()
