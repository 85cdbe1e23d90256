"""Save an edited model atomically, with all that belongs to it."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from manyheads.compute.isolation import exclusive, isolated
from manyheads.files.writing.atomic import writing_folder
from manyheads.models.families import BUNDLED_PREFIX, is_bundled
from manyheads.models.hooks.attached import overridden, require_unhooked
from manyheads.runtimes.transformers.checking import require_comes_back
from manyheads.runtimes.transformers.companions import Companions, copy_companions
from manyheads.runtimes.transformers.configs import config_to_publish, save_generation_config
from manyheads.runtimes.transformers.tokenizer_files import SETTINGS, as_json, save_tokenizer, write_files


def save_checkpoint(
    model: Any,
    tokenizer: Any,
    card: Mapping[str, bytes],
    folder: Path,
    *,
    overwrite: bool,
    sources: Sequence[Path],
    companions: Companions | None = None,
) -> None:
    """`card` is README.md and its images, by their names."""
    require_unhooked(model, "save", changes_only=True)
    companions = companions or Companions()
    with (
        exclusive(model),
        isolated(),
        writing_folder(folder, overwrite=overwrite, sources=sources) as staging,
    ):
        save_model(model, tokenizer, staging, companions)
        write_files(card, staging)
        gone = copy_companions(companions.files, staging)
        require_comes_back(model, staging)
    if gone:
        warnings.warn(f"{folder} lacks files that have gone from its source: {', '.join(gone)}", stacklevel=3)


def save_model(model: Any, tokenizer: Any, folder: Path, companions: Companions) -> None:
    with overridden(model, "generation_config", GenerationConfig()):  # the real one is saved below
        # It renames legacy keys on loading only for its own classes, so a bundled one saves today's names.
        model.save_pretrained(
            folder,
            state_dict=model.state_dict() | companions.tensors,
            save_original_format=not is_bundled(model.config),
        )
    save_generation_config(model, folder)
    save_config(config_to_publish(model.config, companions.config), tokenizer, companions, folder)


def save_config(fields: dict[str, Any], tokenizer: Any, companions: Companions, folder: Path) -> None:
    """Write config.json, and the tokenizer or processor that goes with it."""
    published = companions.tokenizer_files
    is_named = not published or "tokenizer_class" in json.loads(published.get(SETTINGS, "{}"))
    if fields["model_type"].startswith(BUNDLED_PREFIX) and not is_named:
        # Older checkpoints leave the class to the model's type, and transformers knows none for a bundled one.
        fields = fields | {"tokenizer_class": type(getattr(tokenizer, "tokenizer", tokenizer)).__name__}
    (folder / "config.json").write_bytes(as_json(dict(sorted(fields.items()))))
    if tokenizer is not None:
        save_tokenizer(tokenizer, published, folder)
