"""`manyheads.load`."""

import warnings
from os import PathLike, fspath
from typing import Any

from manyheads.loading.checkpoint import LoadOptions, load_model


def load(
    model: str | PathLike[str],
    *,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Any:
    """Load a Hub name or a folder as a transformers model, with the task head that it was saved with.

    An adapter is merged into its base model. A checkpoint that manyheads wrote needs no trust: its bundled
    modeling file is never run.
    """
    loaded = load_model(fspath(model), LoadOptions(device, dtype, trust_remote_code, revision))
    for note in loaded.notes:
        warnings.warn(note, stacklevel=2)
    return loaded.model
