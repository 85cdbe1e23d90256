"""Decoding users' files and writing ours atomically. No torch."""
