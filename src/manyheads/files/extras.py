"""The libraries of the optional extras."""

import importlib
from types import ModuleType

from manyheads.errors import ManyheadsError


def import_extra(module: str, reading: str, extra: str = "data") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise ManyheadsError(
            f"reading {reading} needs {library}; install it with: pip install 'manyheads[{extra}]'"
        ) from error
