"""Small models from scratch, and watching heads while a model trains."""
