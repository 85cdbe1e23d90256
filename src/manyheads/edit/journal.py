"""Finished stages of a long edit, kept on disk so that an interrupted run can go on from them."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.files.atomic import write_file
from manyheads.files.config import read_config
from manyheads.runtime.distributed import on_main

JOURNAL_VERSION = 1
_MANIFEST = "manyheads-resume.json"
_SAMPLED_WEIGHTS = 1024  # of each tensor

Tensors = dict[str, Tensor]


class Journal:
    """Without a folder it remembers nothing. What a run with other `inputs` left there is discarded."""

    def __init__(self, folder: Path | None = None, inputs: Any = None) -> None:
        self._folder = folder
        digest = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()
        self._manifest = {"format_version": JOURNAL_VERSION, "inputs": digest}
        self.resumed = folder is not None and on_main(lambda: self._open(folder))

    def read(self, stage: str) -> Tensors | None:
        folder = self._folder
        return None if folder is None else on_main(lambda: _read(folder / f"{stage}.safetensors"))

    def write(self, stage: str, tensors: Tensors) -> None:
        if (folder := self._folder) is not None:
            on_main(lambda: self._write(folder, stage, tensors))

    def remember(self, stage: str, compute: Callable[[], Tensors]) -> Tensors:
        tensors = self.read(stage)
        if tensors is None:
            tensors = compute()
            self.write(stage, tensors)
        return tensors

    def _open(self, folder: Path) -> bool:
        if (folder / _MANIFEST).exists():
            manifest = read_config(folder / _MANIFEST)
            if manifest == self._manifest:
                return True
            if manifest.get("format_version") != JOURNAL_VERSION:
                raise ManyheadsError(
                    f"{folder} holds unfinished work of format_version {manifest.get('format_version')!r}, and this "
                    f"release reads {JOURNAL_VERSION}; upgrade manyheads, or delete the folder"
                )
            discard_journal(folder)
        elif folder.exists() and (
            not folder.is_dir() or any(not each.name.startswith(".") for each in folder.iterdir())
        ):
            raise ManyheadsError(
                f"{folder} holds something other than an unfinished edit; choose another folder"
            )
        return False

    def _write(self, folder: Path, stage: str, tensors: Tensors) -> None:
        if not (folder / _MANIFEST).exists():
            write_file(folder / _MANIFEST, json.dumps(self._manifest))
        packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        write_file(folder / f"{stage}.safetensors", save(packed))


def fingerprint(model: nn.Module) -> str:
    """Tells one checkpoint from another of the same name. It copies values and sums none, so it is the same on
    any device and number of threads."""
    digest = hashlib.sha256()
    for _, parameter in sorted(model.named_parameters()):
        sample = parameter.detach().flatten()[:: parameter.numel() // _SAMPLED_WEIGHTS + 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _read(path: Path) -> Tensors | None:
    try:
        return load(path.read_bytes())
    except (OSError, SafetensorError):
        return None


def discard_journal(folder: Path) -> None:
    if (folder / _MANIFEST).exists():
        # The manifest goes last, so that a kill here leaves a folder that is still known as ours.
        for stage in folder.glob("*.safetensors"):
            stage.unlink()
        shutil.rmtree(folder)
