"""From a Hub name to a chat in llama.cpp, with a tenth of the heads removed on the way.

    python examples/chat_in_llama_cpp.py "Why is the sky blue?"

llama.cpp must be on PATH. With no text to calibrate on, the model writes its own.
"""

import subprocess
import sys

import torch

import manyheads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
[question] = sys.argv[1:]

smaller = manyheads.prune(MODEL, remove="10%", for_runtime="llama.cpp", fit="quick")
for warning in smaller.warnings:
    print(f"Warning. {warning}")

exported = manyheads.export(smaller, "chat.gguf", to="gguf", precision="q8_0", overwrite=True)
print(f"{smaller.after.heads} of {smaller.before.heads} heads, in {exported.bytes / 2**20:,.0f} MiB")

# One turn, through the chat template that the file holds.
settings = ["--single-turn", "--temp", "0", "-n", "64", "-t", str(torch.get_num_threads())]
subprocess.run(["llama-cli", "-m", exported.path, "-p", question, *settings], check=True)
print(f"To go on chatting: {exported.command}")
