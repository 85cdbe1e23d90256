"""Digests of all that an edit's result depends on. Unfinished work is resumed only if every one is the same."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch

from manyheads.compute.distributed import world_size
from manyheads.data.prose import built_in_prose
from manyheads.edit.request import Request, Text
from manyheads.models.model import HookedModel

# These say where a config came from, and not what the model computes.
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")
_FORMER_SETTINGS = {"most_distilled_on_cpu": 2**27}  # which saved journals were digested with


def input_digests(
    request: Request, method: dict[str, Any], models: Sequence[HookedModel], text: Text
) -> dict[str, str]:
    """By the word that a note uses for each. `method` has the edit's constants, and `models` any teacher too.

    A Hub revision needs no entry, since it can only change the files that are digested here.
    """
    # A later release must come to the same digests, or it would not resume this one's unfinished work.
    settings = [
        request.command,
        request.settings,
        {"fit_settings": method | _FORMER_SETTINGS},
        text.own_tokens,
    ]
    corpus = text.corpus
    return {
        "settings": _digest([settings, world_size()]),
        "config": _digest([_without_provenance(hooked.config_fields()) for hooked in models]),
        "weights": _digest([_weights(hooked) for hooked in models]),
        "dtype": _digest([[hooked.model.dtype, hooked.stored_dtype] for hooked in models]),
        "tokenizer": _digest([_tokenizer(hooked.text_tokenizer) for hooked in models]),
        "text": _digest(
            [
                corpus.context,
                *([_fields(each) for each in part] for part in (corpus.examples, corpus.held_out)),
            ]
        ),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _fields(example: Any) -> dict[str, Any]:
    """Only those that are set, so that a new optional field changes no digest."""
    fields = {name: value for name, value in vars(example).items() if value is not None}
    if "media" in fields:
        fields["media"] = hashlib.sha256(example.media.numpy().tobytes()).hexdigest()
    return fields


def _without_provenance(fields: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(name): _without_provenance(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _PROVENANCE
    }


def _weights(hooked: HookedModel) -> str:
    """Every byte is read and nothing is summed, so it is the same on any device and number of threads."""
    digest = hashlib.sha256()
    for _, tensor in sorted(hooked.model.state_dict().items()):
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _tokenizer(tokenizer: Any) -> list[Any]:
    """Its vocabulary and what it does with text, which stay the same when a library saves it in another form."""
    if tokenizer is None:
        return []
    prose = "".join(record.text for record in built_in_prose())
    return [
        tokenizer.get_vocab(),
        sorted(tokenizer.all_special_ids),
        tokenizer(prose, verbose=False)["input_ids"],
    ]
