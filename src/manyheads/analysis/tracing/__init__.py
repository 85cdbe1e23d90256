"""The heads behind a task."""
