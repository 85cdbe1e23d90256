"""Trace a model into an ONNX graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from manyheads.errors import ManyheadsError
from manyheads.models.model import HookedModel
from manyheads.runtimes.onnx.interface import Interface

GRAPH_FILE = "model.onnx"
_OPSET = 18


def write_graph(hooked: HookedModel, interface: Interface, folder: Path) -> None:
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
    # An input that is also an initializer is optional.
    for value in program.model.graph.inputs:
        if value.name in interface.defaults:
            value.const_value = onnx_ir.tensor(interface.defaults[value.name].numpy(), name=value.name)
            program.model.graph.register_initializer(value)
    program.save(folder / GRAPH_FILE)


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
