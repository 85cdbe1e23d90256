"""Give each KV head only as much of the context as it needs, in only as many bits."""
