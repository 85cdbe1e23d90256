"""Tiny random vision and speech models, with processors and inputs for them."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from manyheads.models.families import FAMILIES
from manyheads.models.layers import listed_layers

from support.tiny import BOS, EOS, PAD, VOCABULARY, shaken, tiny_tokenizer

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_VISION = _SHAPE | {"image_size": 32, "patch_size": 8}
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_WIDE = {"intermediate_size": 48}
_CLIP_TEXT = _SHAPE | _WIDE | _IDS | {"max_position_embeddings": 40}
_WHISPER = (
    _IDS
    | {"d_model": 32, "num_mel_bins": 16, "max_source_positions": 100, "max_target_positions": 16}
    | {"decoder_start_token_id": BOS, "begin_suppress_tokens": None}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    }
)
_MODELS = {
    "vit": ("ViTForImageClassification", _VISION | _WIDE | {"id2label": {0: "cat", 1: "dog", 2: "eel"}}),
    "dinov2": ("Dinov2Model", _VISION),
    "clip": (
        "CLIPModel",
        {"vision_config": _VISION | _WIDE, "text_config": _CLIP_TEXT, "projection_dim": 16},
    ),
    "clip_vision_model": ("CLIPVisionModelWithProjection", _VISION | _WIDE | {"projection_dim": 16}),
    "clip_text_model": ("CLIPTextModel", _CLIP_TEXT),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
}
MEDIA_FAMILIES = list(_MODELS)
RATE = 16000


def media_model(family, backend=None):
    name, settings = _MODELS[family]
    model_class = getattr(transformers, name)
    config = model_class.config_class(**settings)
    model = shaken(lambda: model_class._from_config(config, attn_implementation=backend))
    if not listed_layers(model, FAMILIES[family]):
        pytest.skip(f"this release of transformers lays {family} out in its older way")
    if family == "whisper":
        model.generation_config._from_model_config = False  # or loading would build it anew
        model.generation_config.alignment_heads = [[1, 1], [1, 3]]
    return model


def media_processor(family):
    if family == "whisper":
        extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)
        return transformers.WhisperProcessor(extractor, tiny_tokenizer("bart"))
    if family == "clip_text_model":
        return tiny_tokenizer("bart")
    images = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return transformers.CLIPProcessor(images, tiny_tokenizer("bart")) if family == "clip" else images


def media_data(family, count=10):
    rng = np.random.default_rng(0)
    if family == "whisper":
        return [0.1 * rng.standard_normal(RATE + 1000 * index).astype(np.float32) for index in range(count)]
    if family == "clip_text_model":
        return [f"A photo of {index} cats in the garden." for index in range(count)]
    blocks = rng.integers(0, 256, (count, 5, 6, 3), dtype=np.uint8)
    return [Image.fromarray(block).resize((60, 50)) for block in blocks]


def media_inputs(family):
    generator = torch.Generator().manual_seed(0)
    ids = torch.tensor([[BOS, 7, 9, 11, EOS], [BOS, 20, 8, 30, EOS]])
    if family == "whisper":
        return {"input_features": torch.randn(2, 16, 200, generator=generator), "decoder_input_ids": ids}
    text = {"input_ids": ids} if family in ("clip", "clip_text_model") else {}
    images = (
        {}
        if family == "clip_text_model"
        else {"pixel_values": torch.randn(2, 3, 32, 32, generator=generator)}
    )
    return text | images
