"""Choosing a format for an edited model, saving it, and verifying what was saved."""
