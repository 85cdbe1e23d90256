"""The files of a source that are not its weights, and that travel with an edited checkpoint."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from huggingface_hub import list_repo_files

from manyheads.files.hub import hub_error
from manyheads.files.source import Source
from manyheads.files.writing.atomic import MARKER
from manyheads.modeling import modeling_manyheads as bundled

# Weights in any runtime's format, and a trainer's state. They would all describe the model before the edit.
_WEIGHTS = (
    *(
        "*.safetensors",
        "*.bin",
        "*.index.json",
        "*.pt",
        "*.pth",
        "*.ckpt",
        "*.h5",
        "*.msgpack",
        "*.ot",
        "*.npz",
    ),
    *("*.onnx", "*.onnx_data", "*.onnx.data", "*.gguf", "*.tflite", "*.mlmodel", "*.nemo", "*.distcp"),
)
_OUTDATED = ("config.json", "adapter_config.json", "params.json", Path(bundled.__file__).name)
# These would overrule a tokenizer that the user brought from elsewhere.
_TOKENIZER = (
    *("special_tokens_map.json", "added_tokens.json", "*chat_template*", "tekken.json"),
    *("tokenizer*", "vocab.*", "merges.txt", "*.model"),
)
_SOURCE_CARD = "README.source.md"  # the edited checkpoint has a card of its own


@dataclass(frozen=True)
class Companions:
    files: dict[str, Path] = field(default_factory=dict)  # by their names in the edited checkpoint
    notes: list[str] = field(default_factory=list)


def find_companions(source: Source | None, *, with_tokenizer: bool) -> Companions:
    """Fetch them before the long work starts, so that saving needs no network."""
    if source is None:
        return Companions()
    try:
        names, notes = _listing(source)
        fetched = {name: source.fetch(name) for name in _travelling(source, names, with_tokenizer)}
    # The Hub's client raises its HTTP library's errors too; anything that is not the Hub's is raised again.
    except Exception as error:
        if not isinstance(error, OSError) and not hub_error(error, source.name):
            raise
        reason = str(error).partition("\n")[0]
        return Companions(
            notes=[f"The other files of {source.name}, such as its licence, will not be copied: {reason}"]
        )
    files = {name: path.absolute() for name, path in fetched.items() if path}
    card = files.pop("README.md", None)
    if card and MARKER not in names:
        files[_SOURCE_CARD] = card
    return Companions(files, notes)


def copy_companions(files: Mapping[str, Path], folder: Path) -> list[str]:
    """Copy those that saving has not written anew. Returns the names of any that have gone since."""
    gone = [name for name, path in files.items() if not path.is_file()]
    for name, path in files.items():
        if name not in gone and not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    return gone


def _listing(source: Source) -> tuple[list[str], list[str]]:
    """The names of the source's files, and notes on any that cannot be had."""
    if source.is_folder:
        return _folder_listing(Path(source.location))
    try:
        names = list_repo_files(source.location, revision=source.revision)
    except Exception as error:
        config = source.fetch("config.json") if hub_error(error, source.name) else None
        if config is None:
            raise
        note = f"The Hub did not list the files of {source.name}, so only those downloaded before will be copied."
        return _folder_listing(config.parent)[0], [note]
    prefix = f"{source.subfolder}/" if source.subfolder else ""
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)], []


def _folder_listing(folder: Path) -> tuple[list[str], list[str]]:
    names, notes = [], []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if not path.is_file():
            continue
        # A link in a stranger's folder must not put one of the user's files into a checkpoint that they may
        # publish. The Hub's cache is made of links to its blobs.
        if path.resolve().is_relative_to(folder.resolve()) or "blobs" in path.resolve().parts:
            names.append(name)
        elif not _matches(name, (*_WEIGHTS, *_OUTDATED, *_TOKENIZER, ".*")):
            notes.append(f"{name} is a link to a file outside {folder}, so it will not be copied.")
    return names, notes


def _travelling(source: Source, names: list[str], with_tokenizer: bool) -> list[str]:
    # sentence-transformers keeps the layers that follow the transformer in folders, with weights of their own.
    listed = source.fetch("modules.json") if "modules.json" in names else None
    modules = {module["path"] for module in json.loads(listed.read_bytes())} if listed else set()
    # Any other folder with weights in it is another copy of the model: an export, or a trainer's checkpoint.
    copies = {_top(name) for name in names if _matches(PurePosixPath(name).name, _WEIGHTS)} - modules
    left_out = (*_OUTDATED, *(() if with_tokenizer else _TOKENIZER))
    return [
        name
        for name in names
        if _top(name) not in copies
        and not _matches(_top(name), left_out)
        and not any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
    ]


def _top(name: str) -> str:
    return name.partition("/")[0]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
