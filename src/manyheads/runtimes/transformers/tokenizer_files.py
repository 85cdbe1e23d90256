"""A tokenizer's files as its makers published them.

transformers rebuilds a tokenizer from its class as it loads it, and can lose steps of `tokenizer.json` on the way,
such as the splitting of digits. It also saves in a form that its version 4 cannot read. So the published files are
copied as they are, unless the user has changed the tokenizer since it was loaded.
"""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from manyheads.errors import ManyheadsError
from manyheads.files.source import Source
from manyheads.models.model import HookedModel
from manyheads.runtimes.transformers.listing import list_files

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
_VOCABULARIES = re.compile(
    r"vocab\.(json|txt)|merges\.txt|normalizer\.json|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model(\.v\d+)?"
)
TOKENIZER_FILES = re.compile(
    rf"{_VOCABULARIES.pattern}|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
_STEPS = ("normalizer", "pre_tokenizer", "decoder")
# These say how it was loaded or last called, and nothing about the tokenizer.
_PASSING_STATE = {DEFINITION: ("padding", "truncation"), SETTINGS: ("is_local", "local_files_only")}

Files = dict[str, bytes]  # by name


def published_tokenizer(hooked: HookedModel) -> Files:
    """The files that the model's tokenizer was loaded from, as far as they can still be had."""
    name = getattr(hooked.text_tokenizer, "name_or_path", "")
    source = hooked.source
    if source and source.keeps and name == source.location:
        name = hooked.model.name_or_path  # A loaded SentenceTransformer's files are a temporary copy.
    if not name:
        return {}
    if source is None or name != source.location:
        source = Source(name)
    try:
        listing = list_files(source)
        # Wherever these two lead, they have been read as a tokenizer.
        names = [*listing.names, *{DEFINITION, SETTINGS}.intersection(listing.outside_links)]
        files = {name: source.require(name).read_bytes() for name in filter(TOKENIZER_FILES.fullmatch, names)}
    except (ManyheadsError, OSError):
        return {}
    for link in filter(TOKENIZER_FILES.fullmatch, listing.outside_links):
        # transformers takes any text for a chat template, and would save it as one.
        if link.endswith(".jinja") and b"messages" not in source.require(link).read_bytes():
            raise ManyheadsError(
                f"{link} in {source.name} is a link to a file outside that folder, which is no chat template and "
                "would be saved as one; delete the link"
            )
    return files


def unpublished_notes(hooked: HookedModel, published: Files) -> list[str]:
    name = getattr(hooked.text_tokenizer, "name_or_path", "")
    if published or not name:
        return []
    return [
        f"The tokenizer's files are no longer found in {name}, so it is written as transformers has rebuilt it."
    ]


def tokenizer_files(tokenizer: Any, published: Files) -> Files:
    """The published files, or where the tokenizer has been changed, new ones that still have the published steps."""
    own = _saved(tokenizer)
    unchanged = _saved_after_loading(type(tokenizer), published)
    if own == unchanged and not tokenizer._auto_class:  # A tokenizer with its own code saves that too.
        return published
    if DEFINITION not in own.keys() & unchanged.keys():
        return own
    definition, loaded = json.loads(own[DEFINITION]), json.loads(unchanged[DEFINITION])
    if definition["model"] != loaded["model"]:
        return own
    original = json.loads(published.get(DEFINITION, unchanged[DEFINITION]))
    definition |= {step: original.get(step) for step in _STEPS if definition[step] == loaded[step]}
    vocabularies = {name: content for name, content in published.items() if _VOCABULARIES.fullmatch(name)}
    return own | vocabularies | {DEFINITION: as_json(definition)}


def save_tokenizer(reader: Any, published: Files, folder: Path) -> None:
    """Save a tokenizer or a processor beside the folder's config.json."""
    tokenizer = reader
    if not isinstance(reader, PreTrainedTokenizerBase):
        reader.save_pretrained(folder)
        if (tokenizer := getattr(reader, "tokenizer", None)) is None:
            return
    files = tokenizer_files(tokenizer, published)
    write_files(files, folder)
    if files is published and not _comes_back(tokenizer, folder):
        (folder / SETTINGS).write_bytes(_saved(tokenizer)[SETTINGS])


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def as_json(fields: Any) -> bytes:
    return (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode()


def _comes_back(tokenizer: Any, folder: Path) -> bool:
    """`AutoTokenizer` also goes by the model's type, which an edit may have changed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of the config's older names
            found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        return False
    # That class follows tokenizer.json as it is, but has no special tokens of its own.
    fits = type(found) in (type(tokenizer), TokenizersBackend)
    return fits and all(
        getattr(found, name) == getattr(tokenizer, name)
        for name in ("special_tokens_map", "model_input_names")
    )


def _saved_after_loading(tokenizer_class: Any, files: Files) -> Files:
    """Nothing, if these files are no tokenizer of that class."""
    if files:
        with TemporaryDirectory() as folder, suppress(OSError, ValueError, TypeError):
            write_files(files, Path(folder))
            return _saved(tokenizer_class.from_pretrained(folder))
    return {}


def _saved(tokenizer: Any) -> Files:
    """What `save_pretrained` writes, in terms that transformers 4 reads too."""
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    for name in _PASSING_STATE.keys() & files.keys():
        fields = {
            key: value for key, value in json.loads(files[name]).items() if key not in _PASSING_STATE[name]
        }
        if isinstance(fields.get("extra_special_tokens"), list):
            fields["additional_special_tokens"] = fields.pop("extra_special_tokens")
        if fields.get("tokenizer_class") == "TokenizersBackend":
            fields["tokenizer_class"] = "PreTrainedTokenizerFast"
            fields["model_input_names"] = tokenizer.model_input_names  # version 4 would add token types
        files[name] = (
            json.dumps(fields, ensure_ascii=False).encode() if name == DEFINITION else as_json(fields)
        )
    return files
