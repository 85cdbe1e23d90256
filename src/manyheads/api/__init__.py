"""The public verbs: load, compute, return a result object."""
