"""ONNX: tracing a model into a graph, and checking that graph in ONNX Runtime."""
