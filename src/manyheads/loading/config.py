"""A checkpoint's config, and the class that it is to be loaded as."""

from dataclasses import asdict
from typing import Any

import transformers

from manyheads.errors import ManyheadsError
from manyheads.files.source import Source
from manyheads.modeling import modeling_manyheads as bundled
from manyheads.models.families import BUNDLED_PREFIX, family_name, family_named, is_bundled
from manyheads.models.kinds import AUTO_CLASSES, Kind, kind_of_class
from manyheads.plan import read_record


def load_config(source: Source, fields: dict[str, Any], trust_remote_code: bool) -> Any:
    """`fields` are those of its config.json."""
    if "model_type" not in fields:
        raise ManyheadsError(
            f"the config.json of {source.name} has no model_type; give a checkpoint that transformers saved"
        )
    read_record(fields)  # refuses a record of a later release
    model_type = str(fields["model_type"])
    family = family_named(model_type, (fields.get("text_config") or {}).get("model_type"))
    with source.reading("config"):
        if family and model_type.startswith(BUNDLED_PREFIX):
            # Our own copy of the bundled file serves, so the folder's code never runs.
            stock = transformers.CONFIG_MAPPING[family_name(model_type)]
            config = bundled.reshaped_class(stock).from_pretrained(source.location, **source.arguments)
            config.name_or_path = source.location
            if record := read_record(config):
                # The table knows them, whatever the record says. The first release's records hold none.
                record["traits"] = asdict(family.traits)
            return config
        if model_type not in transformers.CONFIG_MAPPING and not trust_remote_code:
            remedy = (
                "pass --trust-remote-code if you trust its code" if "auto_map" in fields else "upgrade it"
            )
            remedy = "upgrade manyheads" if model_type.startswith(BUNDLED_PREFIX) else remedy
            raise ManyheadsError(
                f"{source.name} has the model_type {model_type!r}, which transformers lacks; {remedy}"
            )
        config = transformers.AutoConfig.from_pretrained(
            source.location, trust_remote_code=trust_remote_code, **source.arguments
        )
        base_class = AUTO_CLASSES["AutoModel"][1].get(model_type)
        if isinstance(base_class, str) and _names_an_unused_head(source, config):
            config.architectures = [base_class]
        return config


def _names_an_unused_head(source: Source, config: Any) -> bool:
    """sentence-transformers runs an embedding model's bare encoder, whichever task head its config names."""
    if config.is_encoder_decoder or (
        config.architectures and kind_of_class(config.architectures[0]) in (None, Kind.FEATURES)
    ):
        return False
    modules = source.settings("modules.json")
    if not modules or modules[0].get("type", "").rpartition(".")[2] != "Transformer":
        return False
    return source.settings("sentence_bert_config.json").get("transformer_task") in (
        None,
        "feature-extraction",
    )


def choose_class(config: Any, trust_remote_code: bool) -> Any:
    architecture = (config.architectures or [""])[0]
    if trust_remote_code and not is_bundled(config):
        for auto_name, path in getattr(config, "auto_map", {}).items():
            if auto_name in AUTO_CLASSES and path.endswith(f".{architecture}"):
                return getattr(transformers, auto_name)
    stock = getattr(transformers, architecture.removeprefix(bundled.PREFIX), None) if architecture else None
    if not (isinstance(stock, type) and issubclass(stock, transformers.PreTrainedModel)):
        # Old checkpoints name classes that are gone. The likeliest head is tried; its weights show if it fits.
        likeliest = ("AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")
        names = [AUTO_CLASSES[auto_name][1].get(family_name(config.model_type)) for auto_name in likeliest]
        stock = getattr(transformers, next(filter(None, names), "AutoModel"))
    return bundled.reshaped_class(stock) if is_bundled(config) else stock
