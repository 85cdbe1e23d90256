"""Writing outputs, so that nothing is lost."""
