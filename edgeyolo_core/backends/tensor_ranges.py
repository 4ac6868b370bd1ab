"""Measures the value ranges of a graph's intermediate tensors."""

from __future__ import annotations

import copy
from typing import Iterable, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgeyolo_core.backends.cpu_graph import load_multi_output_graph


def measure_ranges(model: onnx.ModelProto, tensor_names: Sequence[str], batches: Iterable[np.ndarray]) -> np.ndarray:
    """Run `model` on `batches`, and return the minimum and maximum of each tensor in shape (batches, tensors, 2).

    `tensor_names` must be distinct FP32 tensors.
    """
    instrumented = copy.deepcopy(model)
    graph = instrumented.graph
    del graph.output[:]
    # Reduced inside the graph, so that the backend need not keep every feature map in memory.
    for name in tensor_names:
        for reduction in ("ReduceMin", "ReduceMax"):
            graph.node.append(helper.make_node(reduction, [name], [f"{name}/{reduction}"], keepdims=0))
            graph.output.append(helper.make_tensor_value_info(f"{name}/{reduction}", TensorProto.FLOAT, ()))
    run_graph = load_multi_output_graph(instrumented, "the exported model", 0)
    return np.stack([np.reshape(run_graph(batch), (-1, 2)) for batch in batches])
