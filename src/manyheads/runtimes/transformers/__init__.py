"""Checkpoints that transformers loads: their format, and saving and verifying them."""
