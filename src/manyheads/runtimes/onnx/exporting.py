"""Export a model for ONNX Runtime: trace it, write the folder, and check the graph."""

from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import writing_folder
from manyheads.models.families import family_name
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.runtimes.onnx.checking import check_in_onnx_runtime
from manyheads.runtimes.onnx.folder import feeding_notes, run_command, write_folder
from manyheads.runtimes.onnx.interface import ImageInterface, TensorInterface
from manyheads.runtimes.onnx.sentence_check import why_not_compared
from manyheads.runtimes.onnx.tracing import GRAPH_FILE, write_graph
from manyheads.runtimes.targets import Target, Written
from manyheads.runtimes.transformers.companions import find_companions


def export(hooked: HookedModel, target: Target) -> Written:
    _require_traceable(hooked)
    interface = ImageInterface(hooked) if hooked.medium == Medium.IMAGES else TensorInterface(hooked)
    companions = find_companions(hooked)
    with writing_folder(target.path, overwrite=target.overwrite, sources=[Path(hooked.name)]) as staged:
        write_graph(hooked, interface, staged)
        write_folder(hooked, interface, companions, staged)
        difference = check_in_onnx_runtime(hooked, companions, staged)

    notes = feeding_notes(hooked, interface)
    if hooked.text_format and (reason := why_not_compared(hooked)):
        notes.append(f"The graph was not compared with sentence-transformers, since {reason}.")
    return Written(
        # A graph of more than 2 GB keeps its weights in a second file.
        bytes=sum(file.stat().st_size for file in target.path.glob(f"{GRAPH_FILE}*")),
        architecture=family_name(hooked.config_fields()["model_type"]),
        checked=difference,
        command=run_command(hooked, interface, target.path),
        notes=notes,
    )


def _require_traceable(hooked: HookedModel) -> None:
    """What only the loaded model shows, and not its plan or its config."""
    if hooked.kind == Kind.RANKER:
        raise ManyheadsError(
            f"{hooked.name} is a {hooked.kind}, whose inputs have an axis that the graph lacks; run it in transformers"
        )
    if hooked.untrained and hooked.kind != Kind.FEATURES:
        raise ManyheadsError(f"the graph's outputs would mean nothing: {hooked.untrained}; train it first")
