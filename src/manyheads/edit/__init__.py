"""Calibration statistics, choosing heads, and fitting what remains."""
