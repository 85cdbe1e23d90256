"""The files that travel inside a checkpoint whose plan no stock config can hold."""
