"""A source's tensors that its model class does not load, such as a value head or draft layers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from manyheads.compute.isolation import BUILDING
from manyheads.files.source import Source
from manyheads.loading.checkpoint import OLD_BUFFERS, stored_tensors
from manyheads.loading.config import choose_class, load_config
from manyheads.models.model import HookedModel

_MOST_NAMED = 4


def unused_tensors(hooked: HookedModel, source: Source) -> tuple[dict[str, Tensor], list[str]]:
    """Those that the edited checkpoint keeps, under their own names, and notes on what becomes of each."""
    config_file = source.fetch("config.json")
    if config_file is None:
        return {}, []
    # Only what is on disk is read, since a loaded model may have taken no more than its config from the Hub.
    local = Source(str(config_file.parent))
    bare = _without_prefix(hooked.model)
    used = set(map(bare, hooked.model.state_dict()))
    unknown = [
        name for name in stored_tensors(local) if bare(name) not in used and not OLD_BUFFERS.search(name)
    ]
    if not unknown:
        return {}, []
    unused = {name: path for name, path in _not_loaded(local, unknown).items() if bare(path) not in used}

    # Whatever else lies in an attention layer, such as a scale for each head, describes the heads before the edit.
    edited = {module for layer in hooked.layers for module in (layer.attention, layer.out)}
    inside = tuple(f"{bare(path)}." for path, module in hooked.model.named_modules() if module in edited)
    dropped = {name for name, path in unused.items() if bare(path).startswith(inside)}
    kept: dict[str, Tensor] = {}
    if wanted := unused.keys() - dropped:
        for file in local.weight_files():
            tensors = load_state_dict(str(file))
            kept |= {name: tensors[name].clone() for name in wanted & tensors.keys()}

    notes = []
    if kept:
        notes.append(
            f"The edited checkpoint keeps these unused tensors as they are, unfitted: {_named(kept)}."
        )
    if dropped:
        notes.append(f"These unused tensors belong to the old attention, and stay behind: {_named(dropped)}.")
    return kept, notes


def _not_loaded(source: Source, names: Iterable[str]) -> dict[str, str]:
    """Those for which the source's own class has no place, each with the name that transformers would give it."""
    config = load_config(source, source.settings("config.json"), trust_remote_code=False)
    model_class = choose_class(config, trust_remote_code=False)
    with BUILDING, source.reading("model class"), torch.device("meta"):
        empty = model_class(config)
    places = empty.state_dict()
    conversions = get_model_conversion_mapping(empty)
    renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
    converters = [step for step in conversions if isinstance(step, WeightConverter)]
    paths = {
        name: rename_source_key(name, renamings, converters, empty.base_model_prefix, places)[0]
        for name in names
    }
    return {name: path for name, path in paths.items() if path not in places and name not in places}


def _without_prefix(model: Any) -> Callable[[str], str]:
    """A base model's tensors are saved with its prefix or without, as it has a task head or none."""
    return lambda name: name.removeprefix(f"{model.base_model_prefix}.")


def _named(names: Iterable[str]) -> str:
    first, rest = sorted(names)[:_MOST_NAMED], sorted(names)[_MOST_NAMED:]
    return ", ".join(first) + (f" and {len(rest)} more" if rest else "")
