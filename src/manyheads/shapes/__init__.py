"""Head ids, amounts, layer shapes and the calculator. No torch."""
