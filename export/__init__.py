"""ONNX: building the graph, checking it, and running it."""
