"""A toolkit for the attention heads of transformer models."""
