"""The config and the generation config of an edited checkpoint."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING

from manyheads.models.families import family_name
from manyheads.plan import Plan, read_record
from manyheads.runtimes.transformers.record_names import public_name

Fields = dict[str, Any]

_NEVER_CARRIED = ("_name_or_path", "_commit_hash", "transformers_version")
_CACHE_SETTINGS = ("cache_implementation", "cache_config", "max_cache_len", "compile_config")


def config_to_publish(config: Any, source: Fields) -> Fields:
    """What the edit has not changed is written as in `source`, the config.json that the model came from.

    transformers 5 renames and rewrites fields as it loads them. Its version 4, and the converters that pin it, would
    fall back on their defaults in silence, as for `rope_theta`.
    """
    saved = json.loads(config.to_json_string())
    record = read_record(saved) or {}
    # The records of earlier releases hold whole paths.
    if "source" in record:
        record["source"] = public_name(record["source"])
    for settings in (edit.get("settings", {}) for edit in record.get("edits", ())):
        if "teacher" in settings:
            settings["teacher"] = public_name(settings["teacher"])

    # A field of the source may contradict the edit under another name, so the result must load as the same config.
    with suppress(KeyError, TypeError, ValueError, StrictDataclassError):
        now = _as_loaded(type(config), saved)
        before = _as_loaded(CONFIG_MAPPING[family_name(source["model_type"])], source) if source else {}
        merged = _merged(saved, source, before, now)
        if _holds(_as_loaded(type(config), merged), now):
            return merged
    return saved


def save_generation_config(model: Any, folder: Path) -> None:
    """Once it has been changed, its `save_pretrained` refuses published settings such as top_p without sampling."""
    if model.can_generate():
        model.generation_config.to_json_file(
            folder / "generation_config.json", keys_to_pop=["compile_config"]
        )


def drop_fixed_cache(model: Any, plan: Plan) -> None:
    """A source may ask for a static, offloaded or quantised cache. A model with windows brings its own."""
    if plan.is_windowed and model.can_generate():
        for name in _CACHE_SETTINGS:
            setattr(model.generation_config, name, None)


def _as_loaded(config_class: Any, fields: Fields) -> Fields:
    return config_class.from_dict(copy.deepcopy(fields)).to_dict()


def _merged(saved: Fields, source: Fields, before: Fields, now: Fields) -> Fields:
    """`before` and `now` are the source's fields and the edited model's, both as transformers 5 has loaded them."""
    merged = dict(saved)
    same_rope = before.get("rope_parameters") == now.get("rope_parameters")
    for name, value in source.items():
        is_rope = "rope" in name or "rotary" in name
        if name == "torch_dtype":
            merged[name] = saved.get("dtype", value)
        elif name not in _NEVER_CARRIED and before.get(name) == now.get(name) and (same_rope or not is_rope):
            merged[name] = value
    for name, part in saved.items():
        if isinstance(part, dict) and "model_type" in part:  # such as a multimodal model's text_config
            merged[name] = _merged(part, source.get(name) or {}, before.get(name) or {}, now[name])

    # A model may have no source, or have been loaded with another RoPE.
    rope = dict(saved.get("rope_parameters") or {})
    if "rope_theta" in rope and "rope_theta" not in merged and "rotary_emb_base" not in merged:
        merged["rope_theta"] = rope.pop("rope_theta")
        if rope["rope_type"] != "default":
            merged["rope_scaling"] = rope
    return merged


def _holds(found: Any, expected: Any) -> bool:
    """Whether every expected field is there, at any depth."""
    if not isinstance(expected, Mapping) or not isinstance(found, Mapping):
        return found == expected
    return all(name in _NEVER_CARRIED or _holds(found.get(name), value) for name, value in expected.items())
