"""The files beside the graph, which take a user from a text or an image to its inputs."""

import json
import shlex
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from manyheads.models.families import family_name
from manyheads.models.model import HookedModel
from manyheads.models.text_format import TextFormat
from manyheads.runtimes.onnx.interface import PROMPT_LENGTH, Interface, TensorInterface
from manyheads.runtimes.onnx.tracing import GRAPH_FILE
from manyheads.runtimes.transformers.companions import Companions, copy_companions
from manyheads.runtimes.transformers.configs import config_to_publish, save_generation_config
from manyheads.runtimes.transformers.saving import save_config
from manyheads.runtimes.transformers.tokenizer_files import DEFINITION, SETTINGS, as_json

_EXAMPLE = "A fine day"


def write_stock_files(hooked: HookedModel, companions: Companions, folder: Path) -> None:
    """The config, for labels and end tokens, and the tokenizer. Like the graph, they need no custom code."""
    fields = config_to_publish(hooked.model.config, companions.config)
    fields = {name: value for name, value in fields.items() if name not in ("auto_map", "architectures")}
    fields["model_type"] = family_name(fields["model_type"])
    save_config(fields, hooked.tokenizer, companions, folder)


def write_folder(hooked: HookedModel, interface: Interface, companions: Companions, folder: Path) -> None:
    write_stock_files(hooked, companions, folder)
    save_generation_config(hooked.model, folder)
    # The licence and the prompts are wanted. The modules of sentence-transformers are inside the graph.
    loose = {
        name: path for name, path in companions.files.items() if "/" not in name and name != "modules.json"
    }
    copy_companions(loose, folder)
    if isinstance(interface, TensorInterface):
        _fit_tokenizer(hooked, interface, folder)


def feeding_notes(hooked: HookedModel, interface: Interface) -> list[str]:
    """What sentence-transformers does to a text, and no tokenizer file can hold."""
    text_format = hooked.text_format
    notes = []
    if text_format and text_format.chat:
        notes.append(
            "This model reads each text through its chat template, with any prompt as the system message. Shorten a "
            f"text that would pass {text_format.most_tokens:,} tokens, since the template's end must stay."
        )
    elif text_format and text_format.prompt:
        notes.append(f"Put the model's default prompt, {text_format.prompt!r}, before each text.")
    if PROMPT_LENGTH in interface.defaults:
        notes.append(
            f"The pooling leaves out the prompt. With another than the default one, give {PROMPT_LENGTH}: the number "
            "of its tokens, with the special tokens before it."
        )
    return notes


def run_command(hooked: HookedModel, interface: Interface, folder: Path) -> str:
    """A shell line that prints the graph's first output for one text, or for a black image."""
    arguments = [str(folder)]
    lines = [f'graph = onnxruntime.InferenceSession(sys.argv[1] + "/{GRAPH_FILE}")']
    if isinstance(interface, TensorInterface):
        imports = "import sys, numpy, onnxruntime, transformers"
        arguments += [_EXAMPLE] * (2 if hooked.text_format and hooked.text_format.pairs else 1)
        lines.append("tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])")
        lines.append(f'feed = dict({_tokenizing(hooked.text_format)}, truncation=True, return_tensors="np"))')
        if interface.has_cache:
            empty = 'numpy.zeros((1, past.shape[1], 0, past.shape[3]), "float32")'
            lines.append(f"feed |= {{past.name: {empty} for past in graph.get_inputs()[2:]}}")
    else:
        imports = "import sys, onnxruntime, transformers, PIL.Image"
        lines.append("processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])")
        lines.append('feed = dict(processor(images=PIL.Image.new("RGB", (256, 256)), return_tensors="np"))')
    return shlex.join(
        ["python", "-c", "; ".join([imports, *lines, "print(graph.run(None, feed)[0])"]), *arguments]
    )


def _tokenizing(text_format: TextFormat | None) -> str:
    """The start of a call of the tokenizer on the shell line's texts."""
    prompt = text_format.prompt if text_format else ""
    if text_format is None or text_format.chat is None:
        lead = f"{json.dumps(prompt, ensure_ascii=False)} + " if prompt else ""
        return f"tokenizer({lead}sys.argv[2], *sys.argv[3:]"
    chat = text_format.chat
    messages = [repr(chat.message("system", prompt))] if prompt else []
    for index, role in enumerate(["query", "document"] if text_format.pairs else ["user"], 2):
        messages.append(repr(chat.message(role, _EXAMPLE)).replace(repr(_EXAMPLE), f"sys.argv[{index}]"))
    options = {name: value for name, value in chat.options.items() if name != "truncation"}
    return f"tokenizer.apply_chat_template([{', '.join(messages)}], **{options!r}"


def _fit_tokenizer(hooked: HookedModel, interface: TensorInterface, folder: Path) -> None:
    settings: dict[str, Any] = (
        json.loads((folder / SETTINGS).read_bytes()) if (folder / SETTINGS).exists() else {}
    )
    # ONNX Runtime refuses an input that the graph lacks, so the tokenizer gives only the graph's own.
    settings["model_input_names"] = [name for name in interface.inputs if name.endswith(("_ids", "_mask"))]
    backend = getattr(hooked.tokenizer, "backend_tokenizer", None)
    if backend and not (folder / DEFINITION).exists():
        backend.save(str(folder / DEFINITION))  # Outside Python, this is the one file that is read.
    if text_format := hooked.text_format:
        settings["model_max_length"] = text_format.most_tokens
    if text_format and backend:
        definition = Tokenizer.from_file(str(folder / DEFINITION))
        definition.enable_truncation(text_format.most_tokens, direction=hooked.tokenizer.truncation_side)
        definition.no_padding()  # Some are saved with padding to a fixed length, which a longer text would pass.
        if text_format.lower_case:
            steps = [normalizers.Lowercase(), *filter(None, [definition.normalizer])]
            definition.normalizer = normalizers.Sequence(steps)
            # Any other class would put in its own normaliser.
            settings |= hooked.tokenizer.special_tokens_map | {"tokenizer_class": "PreTrainedTokenizerFast"}
        definition.save(str(folder / DEFINITION))
    (folder / SETTINGS).write_bytes(as_json(settings))
