"""Cut a chat model's cache to a third, and chat with the result in plain transformers.

    python examples/smaller_cache.py chats.jsonl

Each line of the file is {"messages": [{"role": ..., "content": ...}, ...]}.
"""

import sys
from pathlib import Path

from transformers import pipeline

import manyheads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

small = manyheads.share(MODEL, kv_heads=1, data=Path(sys.argv[1]), resume="chat-mqa.unfinished")
small.save("chat-mqa", overwrite=True)
for title, profile in (("Before", small.before), ("After", small.after)):
    print(f"{title}: {profile.cache_bytes_per_token:,} bytes a token, perplexity {profile.perplexity:.2f}")

# From here on manyheads is not needed: the folder holds a stock Llama.
chat = pipeline("text-generation", "chat-mqa", dtype="float32")
for question in ("What is the capital of France?", "Give me two tips for sleeping better."):
    [answer] = chat([{"role": "user", "content": question}], max_new_tokens=60, do_sample=False)
    print(f"\n> {question}\n{answer['generated_text'][-1]['content']}")
