"""Devices, memory, precision and sums across processes."""
