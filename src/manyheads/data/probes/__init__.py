"""Made-up inputs whose right answers are known."""
