"""python cuda_placement.py MODEL...: start the CUDA provider on each, and print where it puts the operators.

The stubs of CUDA's libraries must be on the library path.
"""

import json
import os
import sys
from collections import Counter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime

CUDA = "CUDAExecutionProvider"


def placement(model):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = f"{model}.optimised"
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(model, options, providers=[CUDA])
    assert session.get_providers()[0] == CUDA
    parts = session.get_provider_graph_assignment_info()
    on_gpu = Counter(node.op_type for part in parts if part.ep_name == CUDA for node in part.get_nodes())
    graph = onnx.load(options.optimized_model_filepath).graph
    data = {value.name for value in graph.input}  # sizes are meant to be computed on the CPU
    copied = []
    for node in graph.node:
        if node.op_type != "Shape" and data.intersection(node.input):
            data.update(node.output)
            copied += node.input if node.op_type.startswith("Memcpy") else []
    return {"on_gpu": on_gpu, "copied": copied, "optimised": Counter(node.op_type for node in graph.node)}


print(json.dumps([placement(model) for model in sys.argv[1:]]))
