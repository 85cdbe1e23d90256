"""For each kind of model: its loss, divergence, quality and abilities."""
