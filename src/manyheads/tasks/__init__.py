"""For each kind of model: its inputs, loss, divergence and quality."""
