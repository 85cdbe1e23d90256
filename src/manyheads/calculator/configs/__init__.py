"""Each family's config, read as the shapes of its attention layers."""
