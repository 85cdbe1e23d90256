from manyheads.api.inspect import Census

__all__ = ["Census"]
