"""Finished stages of a long edit, kept on disk so that an interrupted run can go on from them."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from manyheads.compute.distributed import on_main
from manyheads.edit.lock import FolderInUse, claimed
from manyheads.errors import ManyheadsError
from manyheads.files.config import read_config
from manyheads.files.writing.atomic import write_file, writing_file

JOURNAL_VERSION = 2
_MANIFEST = "manyheads-resume.json"

Tensors = dict[str, Tensor]


class Journal:
    """Without a folder it remembers nothing. `inputs` are digests, by name, of all that the stages depend on.

    What a run with other inputs left in the folder moves to one beside it, and comes back with those inputs.
    """

    def __init__(self, folder: Path | None = None, inputs: dict[str, str] | None = None) -> None:
        self._folder = folder = folder and folder.expanduser().resolve()
        self._inputs = inputs or {}
        self._stages: set[Path] = set()  # the files that this run has read or written
        # Where any other run's work went, and whether this run found its own.
        self.notices, self.resumed = ([], False) if folder is None else on_main(lambda: self._open(folder))

    def read(self, stage: str) -> Tensors | None:
        if self._folder is None:
            return None
        path = self._folder / f"{stage}.safetensors"
        tensors = on_main(lambda: _read(path))
        if tensors is not None:
            self._stages.add(path)
        return tensors

    def write(self, stage: str, tensors: Tensors) -> None:
        if self._folder is not None:
            path = self._folder / f"{stage}.safetensors"
            on_main(lambda: self._write(path, tensors))
            self._stages.add(path)

    def remember(self, stage: str, compute: Callable[[], Tensors]) -> Tensors:
        tensors = self.read(stage)
        if tensors is None:
            tensors = compute()
            self.write(stage, tensors)
        return tensors

    def discard(self) -> None:
        """Delete the journal's own files, and its folder if that holds nothing else."""
        folder = self._folder
        if folder is None or not (folder / _MANIFEST).exists():
            return
        # Another run may have taken the folder over since this edit ended.
        with suppress(FolderInUse), claimed(folder):
            if read_config(folder / _MANIFEST).get("inputs") != self._inputs:
                return
            for path in self._stages:
                path.unlink(missing_ok=True)
            _close(folder)

    def _open(self, folder: Path) -> tuple[list[str], bool]:
        notes = []
        if (folder / _MANIFEST).exists():
            found = _inputs_in(folder)
            if found != self._inputs:
                _move(folder, _aside(folder, found))
                notes.append(self._set_aside_note(found, _aside(folder, found)))
        elif folder.is_file() or any(path.is_file() for path in folder.glob("[!.]*")):
            raise ManyheadsError(
                f"{folder} holds something other than an unfinished edit; choose another folder"
            )
        if (_aside(folder, self._inputs) / _MANIFEST).exists():
            _move(_aside(folder, self._inputs), folder)
        return notes, (folder / _MANIFEST).exists()

    def _set_aside_note(self, found: Any, place: Path) -> str:
        if not isinstance(
            found, dict
        ):  # version 1 has one digest, which leaves out the config and the tokenizer
            return (
                f"The unfinished work of an earlier release was set aside in {place}, since it cannot be shown to "
                "belong to this model. Delete that folder if you do not need it."
            )
        changed = ", ".join(name for name, digest in self._inputs.items() if found.get(name) != digest)
        return (
            f"The unfinished work of an earlier run was set aside in {place}, because of a change in: {changed}. "
            "The earlier command will go on from it; delete that folder if you do not need it."
        )

    def _write(self, path: Path, tensors: Tensors) -> None:
        manifest = path.with_name(_MANIFEST)
        if not manifest.exists():
            write_file(manifest, json.dumps({"format_version": JOURNAL_VERSION, "inputs": self._inputs}))
        packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        # Straight to the file: an optimiser's state is large, and a copy of it in bytes costs time and memory.
        with writing_file(path, overwrite=True) as staged:
            save_file(packed, staged)


def _read(path: Path) -> Tensors | None:
    try:
        return load(path.read_bytes())
    except (OSError, SafetensorError):
        return None


def _inputs_in(folder: Path) -> Any:
    manifest = read_config(folder / _MANIFEST)
    version = manifest.get("format_version")
    if version not in range(1, JOURNAL_VERSION + 1):
        raise ManyheadsError(
            f"{folder} holds unfinished work of format_version {version!r}, and this release reads up to "
            f"{JOURNAL_VERSION}; upgrade manyheads, or delete the folder"
        )
    return manifest.get("inputs")


def _aside(folder: Path, inputs: Any) -> Path:
    """Named after the inputs, so that a run finds its own work again."""
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    return folder.with_name(f"{folder.name}-{digest[:12]}")


def _move(source: Path, target: Path) -> None:
    """The manifest comes first and goes last, so that a kill leaves no stage in a folder without one."""
    write_file(target / _MANIFEST, (source / _MANIFEST).read_bytes())
    for stage in source.glob("*.safetensors"):
        shutil.move(stage, target / stage.name)
    _close(source)


def _close(folder: Path) -> None:
    for name in ("*.safetensors", _MANIFEST):
        for staging in folder.glob(f".{name}.unfinished-*"):  # what a kill left of a write
            shutil.rmtree(staging, ignore_errors=True)
    (folder / _MANIFEST).unlink()
    with suppress(OSError):  # it holds something of the user's
        folder.rmdir()
