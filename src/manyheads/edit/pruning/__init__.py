"""Choosing heads, and removing them."""
