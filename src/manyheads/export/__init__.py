"""Write a checkpoint, reload it, verify it."""
