"""Roles, circuits, importance and tracing."""
