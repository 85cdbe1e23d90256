"""GGUF, the format of llama.cpp: which architecture states a model, its tensors and tokenizer, and the check."""
