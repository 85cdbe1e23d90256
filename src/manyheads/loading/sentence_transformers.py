"""Read what sentence-transformers does around a model from the files that it saves. The library is not needed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from manyheads.errors import ManyheadsError
from manyheads.files.source import Source
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel
from manyheads.models.pooling import Pooling
from manyheads.models.text_format import Chat, TextFormat

# Each pooling mode with its switch in older configs, in the order in which those join their results.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
_CLASSIFIERS = (Kind.REGRESSOR, Kind.CLASSIFIER, Kind.MULTI_LABEL)
_POOLED = "sentence_embedding"  # the library's modules hand their results on by name


def with_sentence_modules(hooked: HookedModel) -> HookedModel:
    """The model as the library runs it, if its checkpoint is the library's. What cannot be followed gets a note."""
    source = hooked.source
    # The name of a model that was loaded earlier may lead nowhere now.
    if source is None or not source.is_reachable():
        return hooked
    try:
        with source.reading("sentence-transformers files"):
            modules = source.settings("modules.json")
            if not modules:
                return hooked
            if hooked.kind != Kind.FEATURES and (hooked.kind not in _CLASSIFIERS or len(modules) > 1):
                names = ", ".join(module["type"].rpartition(".")[2] for module in modules)
                raise ManyheadsError(f"the library runs {names}, and the model was opened with its task head")
            general = source.settings("config_sentence_transformers.json")
            text_format = _text_format(hooked, source.settings("sentence_bert_config.json"), general)
            if hooked.kind in _CLASSIFIERS:
                return replace(hooked, text_format=text_format)
            pooling = _pooling(hooked, source, modules, general, text_format)
            # All that a bare encoder's checkpoint can lack is BERT's pooler, which the library does not use.
            return replace(hooked, text_format=text_format, pooling=pooling, untrained=None)
    except ManyheadsError as error:
        hooked.notes.append(
            f"It is treated as a {hooked.kind}, not as sentence-transformers runs it: {error}."
        )
        return hooked


def _text_format(hooked: HookedModel, transformer: dict[str, Any], general: dict[str, Any]) -> TextFormat:
    processing = transformer.get("processing_kwargs") or {}
    text = {**processing.get("text", {}), **processing.get("common", {})}
    template = dict(processing.get("chat_template", {}))
    tokenizing = transformer.get("processor_kwargs") or transformer.get("tokenizer_args") or {}
    modalities = transformer.get("modality_config") or {}
    reading = modalities.get("message") or modalities.get("text") or {}
    unknown = [
        *text.keys() - {"max_length", "padding", "pad_to_multiple_of"},
        *tokenizing.keys() - {"model_max_length", "padding_side"},
        *(transformer.get("config_kwargs") or transformer.get("config_args") or ()),
    ]
    if reading.get("method_output_name", "logits") not in ("last_hidden_state", "logits"):
        unknown.append("method_output_name")
    if unknown:
        raise ManyheadsError(f"its sentence_bert_config.json sets {min(unknown)}, which is not understood")

    limits = [
        template.pop("max_length", None),
        text.get("max_length"),
        tokenizing.get("model_max_length"),
        transformer.get("max_seq_length"),
        getattr(hooked.tokenizer, "model_max_length", None),
        hooked.context,
    ]
    prompts = general.get("prompts") or {}
    prompt = prompts.get(general.get("default_prompt_name")) or ""
    return TextFormat(
        most_tokens=min(next(filter(None, limits)), hooked.context),
        prompt=prompt,
        named_prompts=[other for other in prompts.values() if other and other != prompt],
        lower_case=bool(transformer.get("do_lower_case")),
        chat=Chat(reading.get("format") == "structured", template) if "message" in modalities else None,
        pairs=general.get("model_type") == "CrossEncoder",
    )


def _pooling(
    hooked: HookedModel, source: Source, modules: list[Any], general: dict[str, Any], text_format: TextFormat
) -> Pooling:
    classes = [module["type"].rpartition(".")[2] for module in modules]
    if classes[:2] != ["Transformer", "Pooling"] or not set(classes[2:]) <= set(_AFTER_POOLING):
        raise ManyheadsError(
            f"{source.name} runs the modules {', '.join(classes)}, and only a Transformer and a Pooling, "
            f"followed by any of {', '.join(_AFTER_POOLING)}, are understood"
        )
    settings = source.settings(f"{modules[1]['path']}/config.json")
    named = settings.get("pooling_mode") or [mode for mode, switch in _MODES.items() if settings.get(switch)]
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or not set(modes) <= set(_MODES):
        raise ManyheadsError(
            f"its {modules[1]['path']}/config.json is missing, or pools by none of {', '.join(_MODES)}"
        )

    steps: list[Callable[[Tensor], Tensor]] = []
    width = len(modes) * hooked.d_model
    result = _POOLED
    for name, module in zip(classes[2:], modules[2:], strict=True):
        own = source.settings(f"{module['path']}/config.json")
        if own.get("module_input_name", _POOLED) != result:
            raise ManyheadsError(f"its {module['path']} does not read the result of the module before")
        result = own.get("module_output_name") or result
        width = own.get("out_features", width)
        if name != "Dropout":
            steps.append(_step(source, name, module["path"], own))
    if result != ("scores" if text_format.pairs else _POOLED):
        raise ManyheadsError(f"its last module gives {result}, which the library does not return")
    if (kept := general.get("truncate_dim") or width) < width:
        steps.append(lambda embedding: embedding[:, :kept])
        width = kept

    # One number has no direction, so it is a score whatever the checkpoint calls itself.
    kind = Kind.REGRESSOR if width == 1 else Kind.CLASSIFIER if text_format.pairs else Kind.EMBEDDING
    include_prompt = settings.get("include_prompt", True)
    skipped = 0 if include_prompt or hooked.tokenizer is None else text_format.prompt_tokens(hooked.tokenizer)
    return Pooling(modes, steps, width, kind, include_prompt, skipped)


def _step(source: Source, name: str, folder: str, settings: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    if name == "Normalize":
        return nn.functional.normalize
    path = source.fetch(f"{folder}/model.safetensors") or source.require(f"{folder}/pytorch_model.bin")
    stored = load_state_dict(str(path))
    # Only torch's own classes are looked up, since importing a name from a file could run any code.
    package, _, function = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or not hasattr(nn, function):
        raise ManyheadsError(f"its activation {package}.{function} is not one of torch's")
    activation = getattr(nn, function)()

    def run(given: Tensor) -> Tensor:
        weights = {key: tensor.to(given) for key, tensor in stored.items()}
        if name == "LayerNorm":
            return nn.functional.layer_norm(
                given, given.shape[1:], weights["norm.weight"], weights["norm.bias"]
            )
        result = activation(nn.functional.linear(given, weights["linear.weight"], weights.get("linear.bias")))
        if "residual.weight" in weights:
            return result + nn.functional.linear(given, weights["residual.weight"])
        return result + given if settings.get("use_residual") else result

    return run
