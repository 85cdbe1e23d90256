"""Everything that knows how a transformers model is put together."""
