"""The libraries of the optional `data` extra."""

import importlib
from types import ModuleType

from manyheads.errors import ManyheadsError


def import_extra(module: str, reading: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise ManyheadsError(
            f"reading {reading} needs {library}; install it with: pip install 'manyheads[data]'"
        ) from error
