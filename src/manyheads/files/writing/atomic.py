"""Writing so that a kill or a full disk leaves the complete old output or the complete new one."""

import ctypes
import filecmp
import json
import os
import platform
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from manyheads.errors import ManyheadsError

MARKER = ".manyheads.json"
_MARKER_VERSION = 2
# Version 1 of the marker has no list of files. These are the names that such a folder was written with.
_UNLISTED = re.compile(
    r"(\d+_\w+/)?(model(-\d+-of-\d+)?\.(safetensors|onnx)(\.index\.json|\.data)?|modeling_manyheads\.py|README\.md"
    r"|((generation|tokenizer|preprocessor|processor|sentence_bert)_)?config(_sentence_transformers)?\.json"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|modules|history)\.json|(vocab|merges)\.txt"
    r"|tokenizer\.model|chat_template\.jinja|training\.png)"
)


def check_writable(path: Path) -> None:
    """Refuse now an output file that could not be written after the long work."""
    with _reporting(path):
        if path.is_dir():
            raise ManyheadsError(f"{path} is a folder; give the name of a file to write")
        if path.exists() and not os.access(path, os.W_OK):
            raise ManyheadsError(f"cannot write {path}: it is read-only; choose another name")
        if not is_device(path):
            _try_creating(_real(path))


def write_file(path: Path, content: str | bytes) -> None:
    """Write a whole file, as UTF-8 if it is text. A link is followed, and missing folders are made."""
    check_writable(path)
    payload = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if is_device(path):
        with _reporting(path):
            path.write_bytes(payload)
        return
    with writing_file(path, overwrite=True) as staged:
        staged.write_bytes(payload)


def check_output_file(path: Path, *, overwrite: bool) -> None:
    """Refuse now an output that `writing_file` would refuse."""
    check_writable(path)
    if is_device(path):
        raise ManyheadsError(f"{path} is a device or a pipe; give the name of a file to write")
    if path.exists() and not overwrite:
        raise ManyheadsError(f"{path} exists; pass --overwrite to replace it, or choose another name")


@contextmanager
def writing_file(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a staging path, whose file becomes `path` if the block ends without an exception."""
    check_output_file(path, overwrite=overwrite)
    target = _real(path)
    with _reporting(path):
        with _workspace(target) as workspace:
            staged = workspace / "new"
            yield staged
            _flush(staged)
            if target.exists():
                # The work may have taken long, and the file may have appeared meanwhile.
                check_output_file(path, overwrite=overwrite)
                shutil.copymode(target, staged)
            staged.replace(target)
        _flush(target.parent)


def check_output_folder(folder: Path, *, overwrite: bool, sources: Sequence[Path] = ()) -> None:
    """Refuse now an output folder that could not be written, or whose replacement would lose something."""
    with _reporting(folder):
        target = _real(folder)
        if target.exists():
            _check_replaceable(folder, overwrite, sources)
        _try_creating(target)


@contextmanager
def writing_folder(folder: Path, *, overwrite: bool, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield an empty staging folder, which becomes `folder` if the block ends without an exception."""
    check_output_folder(folder, overwrite=overwrite, sources=sources)
    target = _real(folder)
    with _reporting(folder), _workspace(target) as workspace:
        staging = workspace / "new"
        staging.mkdir()
        yield staging
        marker = {"written_by": "manyheads", "format_version": _MARKER_VERSION, "files": _file_names(staging)}
        (staging / MARKER).write_text(json.dumps(marker) + "\n")
        # safetensors lets only the owner read its files, and a server often runs as another user.
        for weights in staging.rglob("*.safetensors"):
            shutil.copymode(staging / MARKER, weights)
        for path in (*staging.rglob("*"), staging):
            if not path.is_symlink():
                _flush(path)
        if target.exists():
            # The work may have taken hours, and the folder may have changed meanwhile.
            _check_replaceable(folder, overwrite, sources)
            _keep_added_files(target, staging)
            shutil.copymode(target, staging)
            _replace_folder(staging, target)
        else:
            staging.rename(target)
        _flush(target.parent)


def _check_replaceable(folder: Path, overwrite: bool, sources: Sequence[Path]) -> None:
    target = _real(folder)
    # A source folder may be made of links to the real files.
    links = [path for source in sources for path in source.glob("*") if path.is_symlink()]
    for source in (*sources, *links):
        if source.exists() and _holds(target, source):
            relation = "is" if source.samefile(target) else "contains"
            raise ManyheadsError(f"the output {folder} {relation} the source {source}; choose another folder")
    if not target.is_dir():
        raise ManyheadsError(f"{folder} is a file; give the name of a folder to write")
    if any(target.iterdir()):
        if not _marker(target):
            raise ManyheadsError(
                f"{folder} holds files that manyheads did not write, so even --overwrite will not "
                "replace it; choose another folder"
            )
        if not overwrite:
            raise ManyheadsError(f"{folder} exists; pass --overwrite to replace it, or choose another folder")
    if os.path.ismount(target) or _holds(target, Path.cwd()):
        raise ManyheadsError(
            f"{folder} is in use as the working folder or a mount point, so it cannot be replaced; "
            f"name a new folder, such as {folder / 'model'}"
        )
    if not os.access(target, os.W_OK):
        raise ManyheadsError(f"cannot write {folder}: it is read-only; choose another folder")


def _holds(folder: Path, path: Path) -> bool:
    real = _real(path)
    return any(folder.samefile(ancestor) for ancestor in (real, *real.parents))


def _marker(folder: Path) -> dict[str, Any]:
    """What manyheads noted when it wrote this folder. Anyone else's folder has nothing."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        marker = json.loads((folder / MARKER).read_bytes())
        if marker["written_by"] == "manyheads":
            return marker
    return {}


def _file_names(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted({path.relative_to(folder).as_posix() for path in files} - {MARKER})


def _keep_added_files(old: Path, new: Path) -> None:
    """Whatever the user has put into the old folder goes into the new one too."""
    names = _file_names(old)
    written = _marker(old).get("files", filter(_UNLISTED.fullmatch, names))
    for name in set(names) - set(written):
        kept = new / name
        if kept.exists():
            if filecmp.cmp(old / name, kept, shallow=False):
                continue
            kept = _old_name(kept)
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old / name, kept, follow_symlinks=False)
        except (OSError, NotImplementedError):  # Not every file system has hard links.
            shutil.copy2(old / name, kept, follow_symlinks=False)


def _old_name(path: Path) -> Path:
    return path.with_name(f"{path.name}.old-{secrets.token_hex(4)}")


def _replace_folder(staging: Path, target: Path) -> None:
    if _exchange(staging, target):
        return
    # Two renames. The old folder waits outside the workspace, where no clean-up can take it after a kill.
    old = _old_name(target)
    try:
        target.rename(old)
        staging.rename(target)
    finally:
        if old.exists():
            old.rename(staging if target.exists() else target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system and the file system can."""
    if sys.platform != "linux":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    at_fdcwd = -100
    rename_exchange = 2
    arguments = (at_fdcwd, os.fsencode(first), at_fdcwd, os.fsencode(second), rename_exchange)
    return renameat2 is not None and renameat2(*arguments) == 0


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """A hidden folder beside the target, so on its file system. Those of killed runs are cleared away."""
    target.parent.mkdir(parents=True, exist_ok=True)
    owner = f".{target.name[:32]}.unfinished-{re.sub(r'[^A-Za-z0-9]', '', platform.node())[:32]}-"
    with suppress(OSError):
        for path in target.parent.iterdir():
            match = re.fullmatch(rf"{re.escape(owner)}([0-9]{{1,9}})-\w+", path.name)
            if match and not psutil.pid_exists(int(match[1])):
                shutil.rmtree(path, ignore_errors=True)
    workspace = Path(tempfile.mkdtemp(prefix=f"{owner}{os.getpid()}-", dir=target.parent))
    try:
        yield workspace
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _try_creating(target: Path) -> None:
    existing = next(parent for parent in target.parents if parent.exists())
    with tempfile.TemporaryDirectory(prefix=".manyheads-", dir=existing) as trial:
        probe = Path(trial, target.relative_to(existing))
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"\n")


def _flush(path: Path) -> None:
    # Windows flushes only what is open for writing, and some file systems cannot flush a folder.
    if sys.platform != "win32":
        with suppress(OSError) if path.is_dir() else nullcontext(), ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            os.fsync(descriptor)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def is_device(path: Path) -> bool:
    """Whether this is the likes of /dev/stdout or a pipe, which must be written to and never replaced."""
    stream = re.fullmatch(r"/dev/(stdout|stderr|fd/[0-9]+)", path.as_posix())
    return os.path.exists(path) and (stream is not None or not (path.is_file() or path.is_dir()))  # noqa: PTH110


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers raise a full disk as errors of their own, in Rust's words.
        foreign = re.search(r"\(os error ([0-9]+)\)", str(error))
        if isinstance(error, OSError):
            cause = error.strerror or str(error)
        elif foreign and not isinstance(error, ManyheadsError):
            cause = os.strerror(int(foreign[1]))
        else:
            raise
        raise ManyheadsError(
            f"cannot write {path}: {cause}; choose a writable place with enough free space"
        ) from error
