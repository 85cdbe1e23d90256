"""Fitting the weights that remain after an edit."""
