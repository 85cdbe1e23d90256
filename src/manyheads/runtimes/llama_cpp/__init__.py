"""llama.cpp: what it runs, how a model is written as GGUF, and the check of that file."""
