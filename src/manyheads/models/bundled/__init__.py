"""The code that travels inside a checkpoint whose shape no stock config can state."""
