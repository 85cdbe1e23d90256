"""The cache that transformers really allocates, from a short forward pass on the meta device."""

import inspect
import sys
from unittest import mock

import torch
import transformers
from transformers.cache_utils import Cache
from transformers.models.auto import modeling_auto

TOKENS, SOURCE_TOKENS = 3, 5
CLASSES = {
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def allocated(config):
    """For self- and cross-attention, each caching layer's (values a token, window, projection weights)."""
    model = _build(config)
    tokens = torch.ones(1, TOKENS, dtype=torch.long, device="meta")
    inputs = {"input_ids": tokens}
    if config.is_encoder_decoder and "encoder_outputs" in inspect.signature(model.forward).parameters:
        source = torch.ones(1, SOURCE_TOKENS, config.hidden_size, device="meta", dtype=model.dtype)
        encoded = transformers.modeling_outputs.MoEModelOutput(source)
        inputs = {"decoder_input_ids": tokens, "encoder_outputs": encoded}

    written = []
    update = Cache.update

    def note_writer(cache, keys, values, layer_idx, *args, **kwargs):
        frame = sys._getframe(1)
        while not isinstance(frame.f_locals.get("self"), torch.nn.Module):
            frame = frame.f_back
        result = update(cache, keys, values, layer_idx, *args, **kwargs)
        written.append((cache.layers[layer_idx], frame.f_locals["self"]))
        return result

    with (
        torch.no_grad(),
        mock.patch.object(Cache, "update", note_writer),
        mock.patch.object(transformers.PreTrainedModel, "warn_if_padding_and_no_attention_mask"),
    ):
        model(**inputs, use_cache=True)

    found = {TOKENS: [], SOURCE_TOKENS: []}
    for layer, attention in written:
        length = layer.keys.shape[-2]
        # Any tensor that has grown with the tokens counts, such as a sparse indexer's keys.
        values = sum(tensor.numel() for tensor in _tensors(vars(layer)) if length in tensor.shape[1:-1])
        window = getattr(layer, "sliding_window", None)
        found[length].append((values / length, window, matrix_weights(_with_output(model, attention))))
    return found[TOKENS], found[SOURCE_TOKENS]


def predicted(shape):
    """What `allocated` should find, from calc's description of the model."""
    cached = [layer for layer in shape.layers if layer.cached_values]
    return tuple(
        [(layer.cached_values, layer.window, layer.parameters) for layer in cached if layer.cross == cross]
        for cross in (False, True)
    )


def matrix_weights(module):
    linear = (torch.nn.Linear, transformers.Conv1D)
    return sum(part.weight.numel() for part in module.modules() if isinstance(part, linear))


def _build(config):
    model_class = getattr(transformers, CLASSES[config.model_type])
    if model_class.config_class is type(getattr(config, "text_config", None)):
        config = config.text_config
    # The other backends read the values of masks and routers, and meta tensors have none.
    backends = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
    with torch.device("meta"):
        model = model_class._from_config(config, **backends).eval()
    for part in model.modules():
        if type(part).__name__ in (
            "DbrxExperts",
            "SwitchTransformersSparseMLP",
        ):  # They have no such backend.
            part.forward = lambda hidden, *routing: hidden
    return model


def _with_output(model, attention):
    """BERT keeps W_O beside its attention module, which it calls `self`."""
    return next((part for part in model.modules() if part._modules.get("self") is attention), attention)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _tensors(item)


def allocated_state(config):
    """The layers that keep a fixed state, and the recurrent and convolution values of each."""
    model = _build(config)
    with (
        torch.no_grad(),
        mock.patch.object(transformers.PreTrainedModel, "warn_if_padding_and_no_attention_mask"),
    ):
        output = model(torch.ones(1, TOKENS, dtype=torch.long, device="meta"), use_cache=True)
    cache = next(value for value in output.values() if isinstance(value, Cache))
    sizes = [
        tuple(
            sum(map(torch.numel, _tensors(getattr(layer, name, None))))
            for name in ("recurrent_states", "conv_states")
        )
        for layer in cache.layers
    ]
    return [size for size in sizes if any(size)]
