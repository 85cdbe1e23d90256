"""Run the llama.cpp that is on PATH, on one thread."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

_STARTUP_SECONDS = 60


def require(program="llama-perplexity"):
    if shutil.which(program) is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{program} is not on PATH; install llama.cpp, for example from conda-forge")


def run(program, *arguments):
    require(program)
    command = [program, *map(str, arguments)]
    finished = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    assert finished.returncode == 0, finished.stderr
    return finished


def tokens_of(model, text):
    source = model.with_suffix(".txt")
    source.write_bytes(text.encode())
    return json.loads(
        run("llama-tokenize", "-m", model, "-f", source, "--ids", "--no-escape", "--log-disable").stdout
    )


def writing_letters_only(model, tokenizer):
    """llama.cpp's chat refuses to send a broken character, which a random model would soon write."""
    others = [
        token for token in range(len(tokenizer)) if not re.fullmatch("[a-z]+", tokenizer.decode([token]))
    ]
    model.lm_head.weight.data[others] = 0
    return model


@contextmanager
def serving(model):
    """Yield a function that posts JSON to a llama-server of our own, on the loopback address."""
    require("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, body=None):
        content = None if body is None else json.dumps(body).encode()
        with direct.open(f"http://127.0.0.1:{port}/{route}", content, timeout=_STARTUP_SECONDS) as answer:
            return json.load(answer)

    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        1,
        "-np",
        1,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
    ]
    command = ["llama-server", "-m", model, "--jinja", *options]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            deadline = time.monotonic() + _STARTUP_SECONDS
            while not _is_ready(ask):
                assert server.poll() is None, "llama-server stopped"
                assert time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.1)
            yield ask
        finally:
            server.kill()


def stops_at(ask, token):
    """Whether a server that is made to write this token stops there."""
    request = {"prompt": "a", "n_predict": 2, "logit_bias": [[token, 1000]], "temperature": 0}
    return ask("completion", request)["stop_type"] == "eos"


def _is_ready(ask):
    try:
        return ask("health")["status"] == "ok"
    except urllib.error.URLError:
        return False
