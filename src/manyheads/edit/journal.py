"""Finished stages of a long edit, kept on disk so that an interrupted run can go on from them."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from manyheads.errors import ManyheadsError
from manyheads.files.atomic import write_file

JOURNAL_VERSION = 1
_MANIFEST = "manyheads-resume.json"

Tensors = dict[str, Tensor]


class Journal:
    """Without a folder it remembers nothing. What a run with other `inputs` left there is discarded."""

    def __init__(self, folder: Path | None = None, inputs: Any = None) -> None:
        self._folder = folder
        self.resumed = False
        if folder is None:
            return
        digest = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()
        self._manifest = json.dumps({"format_version": JOURNAL_VERSION, "inputs": digest})
        if (folder / _MANIFEST).exists():
            self.resumed = (folder / _MANIFEST).read_text() == self._manifest
            if not self.resumed:
                discard_journal(folder)
        elif folder.exists() and (
            not folder.is_dir() or any(not each.name.startswith(".") for each in folder.iterdir())
        ):
            raise ManyheadsError(
                f"{folder} holds something other than an unfinished edit; choose another folder"
            )

    def read(self, stage: str) -> Tensors | None:
        if self._folder is None:
            return None
        try:
            return load((self._folder / f"{stage}.safetensors").read_bytes())
        except (OSError, SafetensorError):
            return None

    def write(self, stage: str, tensors: Tensors) -> None:
        if self._folder is not None:
            if not (self._folder / _MANIFEST).exists():
                write_file(self._folder / _MANIFEST, self._manifest)
            packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
            write_file(self._folder / f"{stage}.safetensors", save(packed))

    def remember(self, stage: str, compute: Callable[[], Tensors]) -> Tensors:
        tensors = self.read(stage)
        if tensors is None:
            tensors = compute()
            self.write(stage, tensors)
        return tensors


def discard_journal(folder: Path) -> None:
    if (folder / _MANIFEST).exists():
        # The manifest goes last, so that a kill here leaves a folder that is still known as ours.
        for stage in folder.glob("*.safetensors"):
            stage.unlink()
        shutil.rmtree(folder)
