"""Where a checkpoint's files are: in a folder, or on the Hub."""

import json
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manyheads.errors import ManyheadsError
from manyheads.files.hub import hub_error, is_hub_name

# In the order in which transformers looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it: a path, `owner/name` or `owner/name/subfolder`
    revision: str | None = None
    keeps: Any = field(default=None, compare=False)  # a temporary folder, which lasts as long as this does

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.location) and not is_hub_name(self.name)  # noqa: PTH112

    @property
    def location(self) -> str:
        """The local path, or the Hub repository."""
        if is_hub_name(self.name):
            return "/".join(self.name.rstrip("/").split("/")[:2])
        return os.path.expanduser(self.name)  # noqa: PTH111 - pathlib raises on an unknown ~user

    @property
    def subfolder(self) -> str:
        return "/".join(self.name.rstrip("/").split("/")[2:]) if is_hub_name(self.name) else ""

    @property
    def arguments(self) -> dict[str, Any]:
        """What `from_pretrained` needs beside the location."""
        return {"revision": self.revision or "main", "subfolder": self.subfolder}

    def require(self, file: str) -> Path:
        """One of its files, downloaded if need be."""
        if not is_hub_name(self.name):
            return Path(self.location, file)
        from huggingface_hub import hf_hub_download  # slow to import, and calc starts without it

        with self.reading(file):
            subfolder = self.subfolder or None
            return Path(hf_hub_download(self.location, file, subfolder=subfolder, revision=self.revision))

    def fetch(self, file: str) -> Path | None:
        """Like `require`, but None if it has no such file, or without the Hub has none in the cache."""
        try:
            path = self.require(file)
        except ManyheadsError as error:
            from huggingface_hub.errors import EntryNotFoundError

            if isinstance(error.__cause__, EntryNotFoundError):
                return None
            raise
        return path if os.path.isfile(path) else None  # noqa: PTH113

    def settings(self, file: str) -> Any:
        """What one of its JSON files holds, or {} if it has no such file."""
        path = self.fetch(file)
        with self.reading(file):
            return json.loads(path.read_bytes()) if path else {}

    def is_reachable(self) -> bool:
        try:
            return self.fetch("config.json") is not None
        except ManyheadsError:
            return False

    def weight_files(self) -> list[Path]:
        path = next(filter(None, map(self.fetch, _WEIGHT_FILES)), None)
        if path is None or path.suffix != ".json":
            return [path] if path else []
        shards = sorted(set(self.settings(path.name)["weight_map"].values()))
        return [self.require(shard) for shard in shards]

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Within this, whatever a library raises becomes one error that names the cause."""
        try:
            yield
        except ManyheadsError:
            raise
        except Exception as error:  # A damaged file surfaces as nearly any exception.
            refusal = hub_error(error, self.name) if is_hub_name(self.name) else None
            reason = f"cannot load the {what} of {self.name}: {self._reason(error)}"
            raise refusal or ManyheadsError(reason) from error

    def _reason(self, error: Exception) -> str:
        """The library's own words, except where they mislead."""
        message = " ".join(str(error).split())
        for pattern in ("*.safetensors", "pytorch_model*.bin", "*.model", "tokenizer.json"):
            for path in filter(Path.is_file, Path(self.location).glob(pattern) if self.is_folder else ()):
                if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
                    return f"{path.name} is only a Git LFS pointer; run `git lfs pull` in that folder"
        if isinstance(error, pickle.UnpicklingError):
            return (
                "its pickle is damaged or holds more than tensors, and unpickling that could run any code. If you "
                "trust it, load it with from_pretrained(..., weights_only=False), and save it with save_pretrained"
            )
        if "trust_remote_code=True" in message:
            return "it needs the checkpoint's own code; pass --trust-remote-code if you trust that code"
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", message):
            return "there is too little memory; try --dtype bf16, or use a larger machine"
        return message or type(error).__name__
