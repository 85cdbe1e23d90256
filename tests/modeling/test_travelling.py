"""A checkpoint with bits where manyheads is not: in plain transformers, and in its server."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch

from support.tiny import tiny_model, tiny_tokenizer
from support.windowed import windowed

CHAT = [
    {"role": "user", "content": "The ferry left the harbour at dawn, and nobody saw it again until spring."}
]
# It opens the checkpoint, saves it again with transformers alone, and serves that copy.
SERVER = """
import sys
sys.modules["manyheads"] = None
import transformers
from transformers.cli.transformers import main

for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
    auto.from_pretrained("small", trust_remote_code=True).save_pretrained("again")
sys.argv[1:] = ["serve", "again", "--trust-remote-code", "--device=cpu", "--host=127.0.0.1", f"--port={sys.argv[1]}"]
main()
"""


def ask(port, server, log):
    body = json.dumps({"model": "again", "messages": CHAT, "max_tokens": 8, "temperature": 0}).encode()
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        try:
            return json.load(opener.open(request))["choices"][0]["message"]["content"]
        except urllib.error.URLError as error:
            assert isinstance(error.reason, ConnectionRefusedError), log.read_text()[-3000:]
            time.sleep(0.3)
    pytest.fail(log.read_text()[-3000:])


def test_transformers_serve_answers_a_chat_from_a_copy_that_stock_transformers_saved(tmp_path):
    pytest.importorskip("uvicorn")
    intact, tokenizer = tiny_model("llama"), tiny_tokenizer("llama")
    model = windowed(intact)
    tokenizer.chat_template = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "small")
    prompt = tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected, other = (each.generate(prompt, max_new_tokens=8)[0, -8:] for each in (model, intact))
    assert not torch.equal(expected, other)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    log = tmp_path / "log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-c", SERVER, str(port)],
            cwd=tmp_path,
            env=environment,
            start_new_session=True,
            stdout=output,
            stderr=output,
        )
    try:
        assert ask(port, server, log) == tokenizer.decode(expected, skip_special_tokens=True)
    finally:
        os.killpg(server.pid, signal.SIGKILL)  # the model runs in a process of its own
        server.wait()
