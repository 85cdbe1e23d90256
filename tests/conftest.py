import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from manyheads.cli.app import run

from support.shapes import check_shapes

check_shapes()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# Hypothesis also draws on the literals in our source, so any change there would give every test other examples.
providers._get_local_constants = Constants


@pytest.fixture(scope="session")
def test_data():
    """The folder of public corpora (`data/`) and reference scores (`reference/`), which is not in the repository."""
    folder = os.environ.get("MANYHEADS_TEST_DATA")
    if folder and Path(folder).is_dir():
        return Path(folder)
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up("MANYHEADS_TEST_DATA does not name the folder of test corpora")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The message of a refusal, which must be the only thing printed."""
        assert (self.status, self.out) == (2, "")
        assert self.err.startswith("error: ")
        assert self.err.count("error: ") == 1
        return self.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return invoke
