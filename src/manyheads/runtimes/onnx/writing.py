"""Trace a model into an ONNX graph, and write it with its tokenizer."""

import json
import logging
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from manyheads.errors import ManyheadsError
from manyheads.models.families import family_name
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.runtimes.onnx.interface import ImageInterface, TensorInterface

GRAPH_FILE = "model.onnx"
_OPSET = 18


def write_onnx(hooked: HookedModel, folder: Path) -> TensorInterface | ImageInterface:
    interface = ImageInterface(hooked) if hooked.medium == Medium.IMAGES else TensorInterface(hooked)
    free_axes = tuple(
        {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for shape in interface.inputs.values()
    )
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                interface,
                interface.example_inputs(),
                input_names=list(interface.inputs),
                output_names=interface.output_names,
                dynamic_shapes=(free_axes,),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or type(error).__name__).strip().splitlines()[0]
        raise ManyheadsError(
            f"torch cannot trace {hooked.name} ({reason}); run it in transformers"
        ) from error
    assert program is not None
    # Each node would carry a stack trace, with the paths of this machine.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(folder / GRAPH_FILE)
    hooked.tokenizer.save_pretrained(folder)
    if isinstance(interface, TensorInterface):
        _name_tokenizer_inputs(interface, folder)
    _write_config(hooked, folder)
    return interface


def run_command(interface: TensorInterface | ImageInterface, folder: Path) -> str:
    """A shell line that prints the graph's first output for one text, or for a black image."""
    arguments = [str(folder)]
    if isinstance(interface, ImageInterface):
        imports = "import sys, onnxruntime, transformers, PIL.Image"
        feeding = [
            "processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])",
            'feed = dict(processor(images=PIL.Image.new("RGB", (256, 256)), return_tensors="np"))',
        ]
    else:
        arguments.append("A fine day")
        imports = "import sys, numpy, onnxruntime, transformers"
        feeding = [
            'feed = dict(transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="np"))'
        ]
        if interface.has_cache:
            empty = 'numpy.zeros((1, past.shape[1], 0, past.shape[3]), "float32")'
            feeding.append(f"feed |= {{past.name: {empty} for past in graph.get_inputs()[2:]}}")
    opening = f'graph = onnxruntime.InferenceSession(sys.argv[1] + "/{GRAPH_FILE}")'
    lines = [imports, opening, *feeding, "print(graph.run(None, feed)[0])"]
    return shlex.join(["python", "-c", "; ".join(lines), *arguments])


def _name_tokenizer_inputs(interface: TensorInterface, folder: Path) -> None:
    """ONNX Runtime refuses an input that the graph lacks, so the saved tokenizer gives only the graph's own."""
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    settings["model_input_names"] = [name for name in interface.inputs if not name.startswith("past")]
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _write_config(hooked: HookedModel, folder: Path) -> None:
    """For the labels and the end tokens. The graph needs no custom code, so the config must not ask for any."""
    config = hooked.config_fields()
    config["model_type"] = family_name(config["model_type"])
    for key in ("auto_map", "architectures", "_name_or_path"):
        config.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter talks of its own internals, such as each torchvision operator that it skips."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
