"""ONNX Runtime: what it runs, how a model is traced into a graph, and the check of that graph."""
