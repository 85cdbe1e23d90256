"""Stock transformers models whose attention layers have their own heads, KV heads, windows and bits.

manyheads copies this file, and those that it imports, into every checkpoint whose plan no stock config can hold. They
need only torch and transformers. `ManyheadsX` is the stock class `X`, with its attention layers made to follow the
`manyheads` record in the config.
"""

import sys
from functools import cache
from typing import Any

import transformers

if int(transformers.__version__.partition(".")[0]) < 5:
    raise ImportError(f"this checkpoint needs transformers 5, not {transformers.__version__}; upgrade it")

from .keeps import Keep
from .layer import PREFIX, resize, take_over
from .rounding import RoundingTables

__all__ = ["PREFIX", "reshaped_class"]
FORMAT_VERSIONS = (1, 2, 3)


def reshape_model(model: Any) -> None:
    record = model.config.manyheads
    if record["format_version"] not in FORMAT_VERSIONS:
        raise ValueError(
            f"this file reads the format_version {FORMAT_VERSIONS}, not {record['format_version']}"
        )
    present = dict(model.base_model.named_modules())
    for layer in record["layers"].values():
        if layer["attention"] not in present:
            continue
        paths = layer["attention"], layer["qkv"], layer["out"]
        heads = layer["kv_of_head"], layer["bias_columns"]
        attention = take_over(model.base_model, *paths, *heads, record["traits"], model.config)
        resize(model.base_model, attention, layer["out"])
        keeps = Keep.from_entry(layer)
        if any(keep.window for keep in keeps):
            attention.keeps = keeps
        if any(keep.bits for keep in keeps):
            attention.rounding = RoundingTables(len(keeps), attention.d_head, layer["rotary_width"])


def _refuse_continuous_batching(*_: Any, **__: Any) -> None:
    raise ValueError(
        "generate_batch pages its cache by the config's one head count, which these layers lack; use generate"
    )


def _config_class(stock: Any) -> Any:
    model_type = f"manyheads_{stock.model_type}"

    def from_dict(cls: Any, /, fields: dict[str, Any], **keywords: Any) -> Any:
        # `transformers serve` reads the config, and then looks its architecture up in transformers itself.
        # That module replaces itself as it is imported, so the name goes on the class of all its copies.
        for name in fields.get("architectures") or ():
            if name.startswith(PREFIX):
                setattr(type(transformers), name, __getattr__(name))
        return stock.from_dict.__func__(cls, fields, **keywords)

    def to_dict(self: Any) -> dict[str, Any]:
        # PEFT calls this, and then looks the default targets of an adapter up by the model type.
        for name, targets in getattr(sys.modules.get("peft.utils.constants"), "__dict__", {}).items():
            if name.startswith("TRANSFORMERS_MODELS_TO_") and stock.model_type in targets:
                targets.setdefault(model_type, targets[stock.model_type])
        return stock.to_dict(self)

    members = {"__module__": __name__, "model_type": model_type, "to_dict": to_dict}
    members["from_dict"] = classmethod(from_dict)
    members["_auto_class"] = "AutoConfig"  # which makes `save_pretrained` copy these files along
    return type(PREFIX + stock.__name__, (stock,), members)


def _model_class(stock: Any) -> Any:
    def initialise(self: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        if config.get_text_config()._attn_implementation == "vllm":
            raise ValueError(
                "vLLM serves this checkpoint only through manyheads' plug-in: run pip install 'manyheads[vllm]', leave "
                f"out --model-impl, and see in docs/serving.md whether it serves a {stock.config_class.model_type}"
            )
        stock.__init__(self, config, *arguments, **keywords)
        reshape_model(self)
        if stock.config_class.model_type == "whisper":
            # The speech pipeline knows Whisper by this name alone. A saved config takes the name of its class.
            self.config.model_type = "whisper"

    def prepare_cache(
        self: Any, generation_config: Any, inputs: dict[str, Any], *rest: Any, **more: Any
    ) -> Any:
        prepared = stock._prepare_cache_for_generation(self, generation_config, inputs, *rest, **more)
        # Assisted decoding tells the cache's layers what it needs before they have seen a token.
        for module in self.modules():
            if getattr(module, "keeps", ()) and inputs.get("cache") is not None:
                module.windowed_cache(inputs["cache"])
        return prepared

    members: dict[str, Any] = {"__module__": __name__, "__init__": initialise}
    members["_prepare_cache_for_generation"] = prepare_cache
    members["config_class"] = reshaped_class(stock.config_class)
    # A static cache must take each layer's shape from its first keys, not from the config's one head count.
    members["_get_static_cache_init_shape"] = lambda self: None
    members["init_continuous_batching"] = _refuse_continuous_batching
    members["generate_batch"] = _refuse_continuous_batching
    # transformers decides these by reading the source of a class's module.
    members["_can_set_attn_implementation"] = classmethod(lambda cls: True)
    members["_can_set_experts_implementation"] = classmethod(
        lambda cls: stock._can_set_experts_implementation()
    )
    return type(PREFIX + stock.__name__, (stock,), members)


@cache
def reshaped_class(stock: Any) -> Any:
    """The counterpart of a stock config or model class."""
    return _config_class(stock) if issubclass(stock, transformers.PreTrainedConfig) else _model_class(stock)


def __getattr__(name: str) -> Any:
    """Build `ManyheadsX` when `auto_map` or pickle asks for it."""
    stock = getattr(transformers, name.removeprefix(PREFIX), None) if name.startswith(PREFIX) else None
    if not (
        isinstance(stock, type)
        and issubclass(stock, transformers.PreTrainedConfig | transformers.PreTrainedModel)
    ):
        raise AttributeError(name)
    return reshaped_class(stock)
