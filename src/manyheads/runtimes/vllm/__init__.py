"""vLLM, which reads a checkpoint as it is."""
