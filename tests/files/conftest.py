import io
import sys

import pytest


@pytest.fixture(scope="session")
def file(tmp_path_factory):
    """Write text or bytes to a scratch file of this name. Session-wide, so that hypothesis can use it."""
    folder = tmp_path_factory.mktemp("files")

    def write(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return write


@pytest.fixture
def pipe(monkeypatch):
    """Put bytes on standard input."""
    return lambda content: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
