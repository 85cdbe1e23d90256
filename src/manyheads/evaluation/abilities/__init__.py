"""What a causal model can still do, beyond its perplexity. `registry` lists the abilities, and needs no torch."""
