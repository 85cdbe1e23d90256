"""Attention's shapes and costs. No torch."""
