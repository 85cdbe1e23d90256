"""Shrink a chat model's cache to a quarter, and chat with the result in plain transformers.

    python examples/smaller_cache.py [chats.jsonl]

The file holds text like that which the model will read, such as one {"messages": [...]} on each line. Without a
file, the model writes its own calibration text.
"""

import sys
from pathlib import Path

from transformers import pipeline

import manyheads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

data = Path(sys.argv[1]) if len(sys.argv) > 1 else None
small = manyheads.window(MODEL, cache="25%", data=data, resume="chat-windowed.unfinished")
small.save("chat-windowed", overwrite=True)
for title, profile in (("Before", small.before), ("After", small.after)):
    print(f"{title}: {profile.cache_bytes_per_token:,} bytes a token, perplexity {profile.perplexity:.2f}")

# From here on manyheads is not needed. The folder holds the code for the small cache, which transformers must trust.
chat = pipeline("text-generation", "chat-windowed", dtype="float32", trust_remote_code=True)
for question in ("What is the capital of France?", "Give me two tips for sleeping better."):
    [answer] = chat([{"role": "user", "content": question}], max_new_tokens=60, do_sample=False)
    print(f"\n> {question}\n{answer['generated_text'][-1]['content']}")
