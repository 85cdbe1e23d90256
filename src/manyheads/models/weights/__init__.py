"""A model's weights as per-head matrices, whatever its family's layout."""
