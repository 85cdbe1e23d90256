"""The offline page of a circuit."""
