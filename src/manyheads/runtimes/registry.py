"""The runtimes by name, and the refusals that say which of them would do."""

from manyheads.errors import ManyheadsError
from manyheads.models.families import family_name
from manyheads.plan import Plan
from manyheads.runtimes.llama_cpp.runtime import LlamaCpp
from manyheads.runtimes.onnx.runtime import OnnxRuntime
from manyheads.runtimes.runtime import Config, Runtime
from manyheads.runtimes.shapes import ShapeRules
from manyheads.runtimes.transformers.runtime import Transformers
from manyheads.runtimes.vllm.runtime import Vllm

RUNTIMES: dict[str, Runtime] = {
    runtime.name: runtime for runtime in (Transformers(), LlamaCpp(), OnnxRuntime(), Vllm())
}
FOR_NAMES = tuple(name for name, runtime in RUNTIMES.items() if runtime.shaped_families)
EXPORTERS = {runtime.export_format.name: runtime for runtime in RUNTIMES.values() if runtime.export_format}


def runtimes_for(plan: Plan, config: Config) -> list[Runtime]:
    """Those that run a model with this plan."""
    return [runtime for runtime in RUNTIMES.values() if runtime.refusal(plan, config) is None]


def require_runs(runtime: Runtime, plan: Plan, config: Config, model_name: str) -> None:
    if reason := runtime.refusal(plan, config):
        others = [
            f"{other.title} (--to {other.export_format.name})" if other.export_format else other.title
            for other in runtimes_for(plan, config)
        ]
        raise ManyheadsError(f"{model_name} {reason}; as it is, it runs in {' or '.join(others)}")


def require_runtime(name: str) -> None:
    if name not in FOR_NAMES:
        raise ManyheadsError(f"--for is {' or '.join(FOR_NAMES)}, not {name!r}")


def shape_rules(name: str, config: Config) -> ShapeRules:
    """What `--for name` keeps to. A family that the runtime cannot take edited is refused."""
    require_runtime(name)
    runtime = RUNTIMES[name]
    family = family_name(config["model_type"])
    if family not in runtime.shaped_families:
        raise ManyheadsError(
            f"manyheads knows the shapes that {runtime.title} loads for {', '.join(runtime.shaped_families)}, and "
            f"this model is a {family}; leave out --for, and run the result in transformers or through export "
            "--to onnx"
        )
    return runtime.shape_rules(config)
