"""Where a checkpoint's files are, in a folder or on the Hub, and what its weight files hold."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from manyheads.files.hub import hub_location

# In the order in which transformers looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    revision: str | None = None
    keeps: Any = field(default=None, compare=False)  # a temporary folder, which lasts as long as this does

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(os.path.expanduser(self.name))  # noqa: PTH111, PTH112 - pathlib raises on odd names

    @property
    def location(self) -> str:
        """The folder, or the Hub repository."""
        return str(Path(self.name).expanduser()) if self.is_folder else hub_location(self.name)[0]

    @property
    def subfolder(self) -> str:
        return "" if self.is_folder else hub_location(self.name)[1]

    @property
    def arguments(self) -> dict[str, Any]:
        """What `from_pretrained` needs beside the location."""
        return {"revision": self.revision or "main", "subfolder": self.subfolder}

    def fetch(self, name: str) -> Path | None:
        """One of its files, downloaded if need be, or None if it has no such file."""
        path = cached_file(self.location, name, _raise_exceptions_for_missing_entries=False, **self.arguments)
        return None if path is None else Path(path)

    def is_reachable(self) -> bool:
        try:
            return self.fetch("config.json") is not None
        except (OSError, ValueError):  # The Hub's client refuses an odd name with the second.
            return False

    def weight_files(self) -> list[Path]:
        path = next(filter(None, map(self.fetch, _WEIGHT_FILES)), None)
        if path is None:
            return []
        if path.suffix != ".json":
            return [path]
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
        return list(filter(None, map(self.fetch, sorted(shards))))

    def stored_tensors(self) -> dict[str, Tensor]:
        """The name, shape and dtype of every tensor in its weight files, without the values."""
        tensors = {}
        for path in self.weight_files():
            tensors.update(load_state_dict(str(path), map_location="meta"))
        return tensors
