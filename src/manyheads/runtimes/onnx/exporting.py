"""Export a model for ONNX Runtime: trace it, write the folder, and check the graph."""

from pathlib import Path

from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import writing_folder
from manyheads.models.families import family_name
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel
from manyheads.runtimes.onnx.checking import check_in_onnx_runtime
from manyheads.runtimes.onnx.writing import GRAPH_FILE, run_command, write_onnx
from manyheads.runtimes.targets import Target, Written


def export(hooked: HookedModel, target: Target) -> Written:
    _require_traceable(hooked)
    with writing_folder(target.path, overwrite=target.overwrite, sources=[Path(hooked.name)]) as staged:
        interface = write_onnx(hooked, staged)
        difference = check_in_onnx_runtime(hooked, staged / GRAPH_FILE)

    return Written(
        # A graph of more than 2 GB keeps its weights in a second file.
        bytes=sum(file.stat().st_size for file in target.path.glob(f"{GRAPH_FILE}*")),
        architecture=family_name(hooked.config_fields()["model_type"]),
        checked=difference,
        command=run_command(interface, target.path),
    )


def _require_traceable(hooked: HookedModel) -> None:
    """What only the loaded model shows, and not its plan or its config."""
    if hooked.kind == Kind.RANKER:
        raise ManyheadsError(
            f"{hooked.name} is a {hooked.kind}, whose inputs have an axis that the graph lacks; run it in transformers"
        )
    if hooked.untrained and hooked.kind != Kind.FEATURES:
        raise ManyheadsError(f"the graph's outputs would mean nothing: {hooked.untrained}; train it first")
