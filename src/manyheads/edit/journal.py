"""Finished stages of a long edit, kept on disk so that an interrupted run can go on from them."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from manyheads.compute.distributed import on_main
from manyheads.errors import ManyheadsError
from manyheads.files.config import read_config
from manyheads.files.writing.atomic import write_file, writing_file

JOURNAL_VERSION = 2
_MANIFEST = "manyheads-resume.json"

Tensors = dict[str, Tensor]


class Journal:
    """Without a folder it remembers nothing. What a run with other inputs left there is discarded.

    `inputs` are digests by name, and `version_1_inputs` computes the one digest that version 1 would have held.
    """

    def __init__(
        self,
        folder: Path | None = None,
        inputs: dict[str, str] | None = None,
        version_1_inputs: Callable[[], str] = str,
    ) -> None:
        self._folder = folder
        self._inputs = inputs or {}
        # What became of the unfinished work that was found, if there was any.
        self.note = None if folder is None else on_main(lambda: self._open(folder, version_1_inputs))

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

    def _open(self, folder: Path, version_1_inputs: Callable[[], str]) -> str | None:
        if not (folder / _MANIFEST).exists():
            if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
                raise ManyheadsError(
                    f"{folder} holds something other than an unfinished edit; choose another folder"
                )
            return None
        manifest = read_config(folder / _MANIFEST)
        version, inputs = manifest.get("format_version"), manifest.get("inputs")
        if version not in (1, JOURNAL_VERSION):
            raise ManyheadsError(
                f"{folder} holds unfinished work of format_version {version!r}, and this release reads up to "
                f"{JOURNAL_VERSION}; upgrade manyheads, or delete the folder"
            )
        if inputs == self._inputs:
            return "Resumed an interrupted run."
        if version == 1 and inputs == version_1_inputs():
            self._write_manifest(folder)  # its stages are laid out as today's, and all still serve
            return (
                "Resumed an interrupted run of an earlier release, which did not record the model's config, dtype "
                "or tokenizer. If you have changed one of them since, run the command again."
            )
        discard_journal(folder)
        changed = ["its inputs"]
        if isinstance(inputs, dict):
            changed = [name for name, digest in self._inputs.items() if inputs.get(name) != digest]
        return f"The unfinished work of an earlier run was discarded, because of a change in: {', '.join(changed)}."

    def _write(self, folder: Path, stage: str, tensors: Tensors) -> None:
        if not (folder / _MANIFEST).exists():
            self._write_manifest(folder)
        packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        # Straight to the file: an optimiser's state is large, and a copy of it in bytes costs time and memory.
        with writing_file(folder / f"{stage}.safetensors", overwrite=True) as staged:
            save_file(packed, staged)

    def _write_manifest(self, folder: Path) -> None:
        write_file(
            folder / _MANIFEST, json.dumps({"format_version": JOURNAL_VERSION, "inputs": self._inputs})
        )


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
