"""A builder of ONNX nodes, and the box decoding steps that all model families have in common."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class GraphBuilder:
    """Collects ONNX nodes that are written as calls, such as `op("Mul", "x", 0.5)`.

    Generated node and constant names are `prefix` and a counter, so the order of the calls determines them.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, op_type: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Append a node and return its output's name. An input that is not a tensor name becomes a constant."""
        name = f"{self._prefix}{op_type}_{len(self.nodes)}"
        # Only TopK has two outputs, and only its second, the indices, is used.
        output_names = [f"{name}_values", name] if op_type == "TopK" else [output or name]
        input_names = [item if isinstance(item, str) else self.add_constant(item) for item in inputs]
        self.nodes.append(helper.make_node(op_type, input_names, output_names, name, **attributes))
        return output_names[-1]

    def slice_columns(self, rows: str, start: int, end: int) -> str:
        """Append the node for `rows[:, :, start:end]` and return its output's name."""
        return self("Slice", rows, [start], [end], [2])

    def add_constant(self, values: Any) -> str:
        """Add `values` as a float32 or int64 constant, and return its name."""
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, f"{self._prefix}constant_{len(self.constants)}"))
        return self.constants[-1].name


def build_xyxy(op: GraphBuilder, center: str, size: str) -> str:
    """Append nodes to `op` that convert `center` and `size`, each (batch, cells, 2), to xyxy boxes."""
    half_size = op("Mul", size, 0.5)
    return op("Concat", op("Sub", center, half_size), op("Add", center, half_size), axis=2)


def build_candidates(
    op: GraphBuilder,
    xyxy: str,
    class_scores: str,
    objectness: str | None = None,
    apply_sigmoid: bool = False,
    classes_first: bool = False,
) -> str:
    """Append nodes to `op` that compute (batch, cells, 6) candidates: xyxy, confidence and class id.

    The confidence is the maximum of `class_scores`, times `objectness` if given. Logits need `apply_sigmoid`.
    `class_scores` is (batch, cells, classes), or (batch, classes, cells) with `classes_first`.
    """
    if not classes_first:
        # OpenVINO vectorizes ArgMax across the axes after the reduced one, and is 20 times slower if there is none.
        class_scores = op("Transpose", class_scores, perm=[0, 2, 1])
    factors = [op("Reshape", op("ReduceMax", class_scores, axes=[1]), [0, -1, 1])]
    if objectness:
        factors.append(objectness)
    if apply_sigmoid:
        # The sigmoid is monotonic, so only the maximum needs it.
        factors = [op("Sigmoid", factor) for factor in factors]
    confidence = op("Mul", *factors) if objectness else factors[0]
    class_id = op("Reshape", op("Cast", op("ArgMax", class_scores, axis=1), to=TensorProto.FLOAT), [0, -1, 1])
    return op("Concat", xyxy, confidence, class_id, axis=2)
