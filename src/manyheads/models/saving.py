"""Write a model and its tokenizer as transformers does."""

from pathlib import Path
from typing import Any

from manyheads.models import modeling_manyheads as bundled
from manyheads.models.loading import quietly


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    # transformers renames legacy keys on loading only for its own classes, so a bundled one saves today's names.
    stock = not type(model).__name__.startswith(bundled.PREFIX)
    with quietly():
        model.save_pretrained(folder, save_original_format=stock)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
