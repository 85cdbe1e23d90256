"""The multi-head attention layer and its cache."""
