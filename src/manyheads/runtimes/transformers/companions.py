"""All that an edited checkpoint takes over from its source, beside the model itself.

People publish these folders, and a source folder may hold anything. So a file travels only if it is on a list.
"""

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from manyheads import modeling
from manyheads.errors import ManyheadsError
from manyheads.files.source import Source
from manyheads.files.writing.atomic import MARKER
from manyheads.models.model import HookedModel
from manyheads.runtimes.transformers.listing import list_files
from manyheads.runtimes.transformers.tokenizer_files import (
    TOKENIZER_FILES,
    published_tokenizer,
    unpublished_notes,
)
from manyheads.runtimes.transformers.unused_tensors import unused_tensors

_SOURCE_CARD = "README.source.md"  # the edited checkpoint has a card of its own
_TERMS = re.compile(
    r"((model[-_])?licen[cs]e([-_.](model|code|weights|apache|mit))?|copying|notice|use_policy)(\.(md|txt|rst|pdf))?",
    re.IGNORECASE,
)
_PROCESSOR = re.compile(r"(video_)?(pre)?processor_config\.json")
_SENTENCE_SETTINGS = re.compile(r"modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
# These are written anew, or belong to git or the Hub's client, so nobody misses them.
_REPLACED = re.compile(
    r"(generation_|adapter_)?config\.json|(pytorch_)?model([-.].*)?\.(safetensors|bin)(\.index\.json)?"
    r"|\.manyheads\.json|edit-\d+\.png|\.git(attributes|/.*)|(\.cache|__pycache__)/.*"
)
_MODELING = {path.name for path in Path(modeling.__file__).parent.glob("*.py")}
_MOST_NAMED = 20


@dataclass(frozen=True)
class Companions:
    files: dict[str, Path] = field(default_factory=dict)  # by their names in the edited checkpoint
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # the source's config.json
    tensors: dict[str, Tensor] = field(default_factory=dict)  # that the model's class does not use
    notes: list[str] = field(default_factory=list)


def find_companions(hooked: HookedModel) -> Companions:
    """Fetch them before the long work starts, so that saving needs no network."""
    source = hooked.source
    tokenizer_files = published_tokenizer(hooked)
    found = Companions(tokenizer_files=tokenizer_files, notes=unpublished_notes(hooked, tokenizer_files))
    if source is None:
        return found
    try:
        config = source.settings("config.json")
        files, file_notes = _travelling_files(source)
        tensors, tensor_notes = unused_tensors(hooked, source)
    except (ManyheadsError, OSError) as error:
        found.notes.append(
            f"The other files of {source.name}, such as its licence, will not be copied: {error}"
        )
        return found
    return Companions(files, tokenizer_files, config, tensors, [*found.notes, *file_notes, *tensor_notes])


def copy_companions(files: Mapping[str, Path], folder: Path) -> list[str]:
    """Copy those that saving has not written anew. Returns the names of any that have gone since."""
    gone = [name for name, path in files.items() if not path.is_file()]
    for name, path in files.items():
        if name not in gone and not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    return gone


def _travelling_files(source: Source) -> tuple[dict[str, Path], list[str]]:
    """The files, and notes that name those that stay behind."""
    listing = list_files(source)
    # sentence-transformers keeps the layers that follow the transformer in folders, with weights of their own.
    modules = source.settings("modules.json") if "modules.json" in listing.names else []
    module_files = {f"{module['path']}/{name}" for module in modules for name in _MODULE_FILES}
    wanted = [
        name
        for name in listing.names
        if name in ("README.md", _SOURCE_CARD, *module_files)
        or any(pattern.fullmatch(name) for pattern in (_TERMS, _PROCESSOR, _SENTENCE_SETTINGS))
    ]
    files = {name: source.require(name).absolute() for name in wanted}
    card = files.pop("README.md", None)
    if card and MARKER not in listing.names:
        files[_SOURCE_CARD] = card

    notes = []
    if others := _named(set(listing.names) - set(wanted)):
        notes.append(
            f"These files of {source.name} stay behind, since the edited model needs none: {others}."
        )
    if links := _named(listing.outside_links):
        notes.append(f"These are links to files outside {source.name}, so they will not be copied: {links}.")
    if not listing.is_complete:
        notes.append(
            f"The Hub did not list the files of {source.name}, so only those downloaded before will be copied."
        )
    return files, notes


def _named(names: Iterable[str]) -> str:
    """A folder is named once, for all that it holds."""
    missed = (
        name
        for name in {*names} - _MODELING
        if not (_REPLACED.fullmatch(name) or TOKENIZER_FILES.fullmatch(name))
    )
    tops = sorted({re.sub("/.*", "/", name) for name in missed})
    more = f" and {len(tops) - _MOST_NAMED} more" if len(tops) > _MOST_NAMED else ""
    return ", ".join(tops[:_MOST_NAMED]) + more
