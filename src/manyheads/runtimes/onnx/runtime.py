"""What ONNX Runtime runs: any heads in any layer, since the graph is traced from the model itself."""

from manyheads.plan import Plan
from manyheads.runtimes.runtime import Config, ExportFormat, Runtime

_GROWING_ROPE = ("dynamic", "longrope")


class OnnxRuntime(Runtime):
    name = "onnx"
    title = "ONNX Runtime"
    export_format = ExportFormat(
        "onnx",
        precisions=("f32",),
        writer="manyheads.runtimes.onnx.exporting",
        compared="outputs",
        dtype="fp32",
        reads=("text", "images"),
        libraries=("onnxruntime", "onnxscript", "onnx"),
    )

    def refusal(self, plan: Plan, config: Config) -> str | None:
        rope_type = (config.get("rope_parameters") or config.get("rope_scaling") or {}).get("rope_type")
        if plan.is_windowed:
            return "has a window for each head, which a graph's cache cannot keep"
        if any(layer.name.startswith("dec.") for layer in plan.layers):
            return "is an encoder-decoder, which one graph cannot hold with its cache"
        if any(layer.name.startswith("text.") for layer in plan.layers):
            return "has two towers, for images and text, and a graph holds one"
        if rope_type in _GROWING_ROPE:
            return f"has {rope_type} RoPE, which changes with the text's length where a graph's is fixed"
        return None
