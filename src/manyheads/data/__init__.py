"""Records to token batches, and the built-in probes."""
