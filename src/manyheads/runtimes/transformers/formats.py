"""The formats in which an edited model is saved: a stock config where one fits, else with the bundled code."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from manyheads.modeling import modeling_manyheads as bundled
from manyheads.modeling.layer import PREFIX
from manyheads.models.families import Family
from manyheads.models.kinds import AUTO_CLASSES, twin_class
from manyheads.models.layers import Layer, blocks_path, even_groups, family_of, plan_of
from manyheads.models.rebuilding import stock_class_of
from manyheads.models.weights.views import bias_columns, spec_of
from manyheads.models.windows import rounding_of
from manyheads.plan import read_record
from manyheads.runtimes.transformers.record_names import public_name

# A stock class such as LlamaForCausalLM would ignore the record, and load the intact model. Its config class reads a
# nested dictionary with its own model_type in preference to the whole file, and fails on this label, which it quotes.
_STOCK_GUARD = "with_a_stock_class"
_LOAD_IT_WITH_ITS_CODE = (
    "manyheads edited this model: load it with an AutoModel class and trust_remote_code=True"
)

# A stock class, the changes to its config, and the tensors that change with them.
_Candidate = tuple[Any, dict[str, Any], dict[str, Tensor]]


@dataclass(frozen=True)
class CheckpointFormat:
    model_class: Any
    config: Any
    replacements: dict[str, Tensor] = field(default_factory=dict)  # changed tensors, but for Q, K, V and O

    @property
    def name(self) -> str:
        return "bundled" if self.model_class.__name__.startswith(PREFIX) else "stock"


def current_format(model: Any) -> CheckpointFormat:
    """The format that a model already has, with our own copy of the bundled classes."""
    stock = stock_class_of(model)
    if stock is type(model):
        return CheckpointFormat(stock, copy.deepcopy(model.config))
    fields = _fields(model) | {"auto_map": model.config.auto_map}
    fields["manyheads"]["traits"] = asdict(_family(model).traits)  # the first release's records hold none
    return _build(model, bundled.reshaped_class(stock), fields, {})


def choose_format(model: Any, layers: Sequence[Layer], source: str) -> CheckpointFormat:
    """The first format that can hold these layers. `model.config` still describes the model before the edit."""
    stock = stock_class_of(model)
    earlier = read_record(model.config) or {"source": source, "edits": []}
    history = {
        name: copy.deepcopy(earlier[name]) for name in ("source", "revision", "edits") if name in earlier
    }
    history["source"] = public_name(history["source"])
    fields = _fields(model) | {"manyheads": history | _layout(model, layers)}
    for model_class, changes, replacements in _stock_candidates(model, layers, stock):
        changed = copy.deepcopy(fields)
        changed.get("text_config", changed).update(changes)
        for entry in changed["manyheads"]["layers"].values():
            entry["bias_columns"] = list(range(len(entry["heads"])))
        # A config class may refuse the shape; Llama's wants the heads to divide the width.
        with suppress(StrictDataclassError):
            return _build(model, model_class, changed, replacements)
    fields["manyheads"]["traits"] = asdict(_family(model).traits)
    fields["auto_map"] = _auto_map(stock)
    fields[_STOCK_GUARD] = {
        "model_type": stock.config_class.model_type,
        "id2label": {_LOAD_IT_WITH_ITS_CODE: ""},
    }
    return _build(model, bundled.reshaped_class(stock), fields, {})


def will_be_bundled(model: Any, layers: Sequence[Layer], shapes: Mapping[Layer, tuple[int, int]]) -> bool:
    """Whether no stock config could hold the model, once each of `shapes` has these heads and KV heads."""
    planned = []
    for layer in layers:
        if layer in shapes:
            heads, kv_heads = shapes[layer]
            layer = replace(layer, head_ids=layer.head_ids[:heads], kv_of_head=even_groups(heads, kv_heads))
        planned.append(layer)
    return choose_format(model, planned, "").name == "bundled"


def has_stock_uniform_shape(model: Any) -> bool:
    return _family(model).free_head_count or shares_position_bias(model)


def shares_position_bias(model: Any) -> bool:
    """Whether a stock config can only drop the same heads from every layer of a stack."""
    return _family(model).position_bias_table is not None


def _family(model: Any) -> Family:
    family = family_of(model)
    assert family is not None, "call require_weights first"
    return family


def _fields(model: Any) -> dict[str, Any]:
    dropped = ("model_type", "auto_map", "architectures", _STOCK_GUARD)
    return {name: value for name, value in model.config.to_dict().items() if name not in dropped}


def _build(
    model: Any, model_class: Any, fields: dict[str, Any], tensors: dict[str, Tensor]
) -> CheckpointFormat:
    config = model_class.config_class.from_dict(fields | {"architectures": [model_class.__name__]})
    config._attn_implementation = model.config._attn_implementation
    return CheckpointFormat(model_class, config, tensors)


def _layout(model: Any, layers: Sequence[Layer]) -> dict[str, Any]:
    """The plan's record, and where the bundled code finds each layer's modules."""
    record = plan_of(layers).to_record()
    for layer, entry in zip(layers, record["layers"].values(), strict=True):
        spec = spec_of(layer)
        block = f"{blocks_path(model, spec)}.{layer.index}"
        entry["bias_columns"] = list(bias_columns(layer))
        entry["attention"] = f"{block}.{spec.attention}"
        entry["qkv"] = list(spec.qkv)
        entry["out"] = f"{block}.{spec.out}"
        if rounding := rounding_of(layer):
            entry["rotary_width"] = 2 * len(rounding.frequencies)
    return record


def _stock_candidates(model: Any, layers: Sequence[Layer], stock: Any) -> Iterator[_Candidate]:
    if plan_of(layers).is_windowed:
        return
    family = _family(model)
    heads = len(layers[0].head_ids)
    kv_heads = layers[0].kv_heads
    if (
        not heads
        or heads % kv_heads
        or any(layer.kv_of_head != even_groups(heads, kv_heads) for layer in layers)
    ):
        return
    if family.free_head_count:
        counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": layers[0].d_head}
        yield stock, counts, {}
        yield from _twin_candidates(model, stock, counts)
    elif kv_heads == heads and family.head_count_field:
        columns = {(spec_of(layer).stack, bias_columns(layer)) for layer in layers if layer.stack != "cross"}
        kept = dict(columns)
        if len(kept) == len(columns):  # each stack's layers all keep the same heads
            tables = {
                name: table.detach()[:, list(kept["dec" if "decoder." in name else "enc"])]
                for name, table in model.named_parameters()
                if f".{family.position_bias_table}." in name
            }
            yield stock, {family.head_count_field: heads}, tables
    elif all(layer.original_count == heads for layer in layers):
        if kv_heads == (1 if family.only_if == "multi_query" else heads):
            yield stock, {}, {}
        elif kv_heads == 1:
            yield from _twin_candidates(model, stock, {})


def _twin_candidates(model: Any, stock: Any, changes: dict[str, Any]) -> Iterator[_Candidate]:
    twin = _family(model).twin
    # The decoder inside a vision-language model keeps its class.
    if twin is None or model.config.sub_configs or any(getattr(model.config, name) for name in twin.unless):
        return
    tensors = {}
    if twin.mask_buffer:
        context = model.config.max_position_embeddings
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        tensors[prefix + twin.mask_buffer] = torch.ones(context, context, dtype=torch.bool).tril()
    if model_class := twin_class(stock, twin.model_type):
        yield model_class, changes | twin.settings, tensors


def _auto_map(stock: Any) -> dict[str, str]:
    """Every task head of the family, so that an edited encoder can be fine-tuned for any of them."""
    model_type = stock.config_class.model_type
    classes = {auto: names[model_type] for auto, (_, names) in AUTO_CLASSES.items() if model_type in names}
    # A multimodal config may also open as its text model alone, whose class reads another config.
    classes = {
        auto: name
        for auto, name in classes.items()
        if getattr(transformers, name).config_class is stock.config_class
    }
    classes["AutoConfig"] = stock.config_class.__name__
    module = bundled.__name__.rpartition(".")[2]
    return {auto: f"{module}.{PREFIX}{name}" for auto, name in classes.items()}
