"""The one error that manyheads raises on purpose."""


class ManyheadsError(ValueError):
    """Bad input, or a model that cannot do what was asked. The message names the cause and the remedy."""
