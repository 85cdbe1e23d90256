"""Write a GGUF file."""

import re
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers import Tokenizer

from manyheads.models.model import HookedModel
from manyheads.progress import track
from manyheads.runtimes.llama_cpp.architecture import Architecture
from manyheads.runtimes.llama_cpp.generation import add_sampling, add_stop_tokens
from manyheads.runtimes.llama_cpp.rope import add_rope
from manyheads.runtimes.llama_cpp.tensors import FileTensor, file_tensors
from manyheads.runtimes.llama_cpp.tokenizer import add_tokenizer
from manyheads.runtimes.transformers.record_names import public_name

_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def write_gguf(
    hooked: HookedModel, backend: Tokenizer, architecture: Architecture, precision: str, path: Path
) -> tuple[list[FileTensor], list[str]]:
    """Returns what was written, and warnings of what could not be. A tokenizer is refused before the first byte."""
    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        # `check_outputs` knows our files by these first keys.
        writer.add_name(_name(hooked))
        writer.add_file_type(_FILE_TYPES[precision])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, hooked, architecture)
        add_rope(writer, hooked.config_fields(), architecture.d_head)
        warnings = [
            *add_tokenizer(writer, hooked, backend),
            *add_stop_tokens(writer, hooked),
            *add_sampling(writer, hooked.model.generation_config, architecture.context),
        ]
        tensors = file_tensors(hooked, architecture, precision)
        for tensor in tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("float32"), tensor.nbytes, tensor.type)

        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        stand_in: Any
        for stand_in in track(tensors, "Writing tensors"):
            writer.write_tensor_data(stand_in)
    return tensors, warnings


def _name(hooked: HookedModel) -> str:
    """llama.cpp turns on the rules of two other tokenizers if it finds their models' names in this one."""
    name = public_name(hooked.name).rpartition("/")[2]
    return re.sub("(phi)-?(3)|(modern)-(bert)", r"\1\3_\2\4", name, flags=re.IGNORECASE)


def _add_shape(writer: gguf.GGUFWriter, hooked: HookedModel, architecture: Architecture) -> None:
    config = hooked.config_fields()

    def by_layer(counts: list[int]) -> list[int] | int:
        return counts if architecture.name == "deci" else counts[0]

    writer.add_block_count(len(architecture.layers))
    writer.add_context_length(architecture.context)
    writer.add_vocab_size(hooked.vocabulary_size)
    writer.add_embedding_length(hooked.d_model)
    writer.add_feed_forward_length(by_layer([config["intermediate_size"]] * len(architecture.layers)))
    writer.add_head_count(by_layer([len(layer.heads) for layer in architecture.layers]))
    writer.add_head_count_kv(by_layer([len(layer.kv_heads) for layer in architecture.layers]))
    # Without these two, llama.cpp would take a head's size to be the width over the heads.
    writer.add_key_length(architecture.d_head)
    writer.add_value_length(architecture.d_head)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
