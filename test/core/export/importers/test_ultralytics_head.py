"""The replacement of an Ultralytics head's decoding, on a synthetic head with known outputs."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.export.assemble import assemble_model
from edgeyolo_core.export.importers.ultralytics_head import replace_decoding
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.model_file.graph_builder import GraphBuilder

STRIDES = (8, 16)
# As many classes as box channels, so that only the graph's structure distinguishes the two branches.
BIN_COUNT, CLASS_COUNT = 4, 16


def create_head(concatenates_branches_first):
    """A white pixel gives class 5 the logit 1 at stride 8, and 2 at stride 16. Distances are 1, 0, 2 and 3 cells."""
    op = GraphBuilder()
    box_bias = 50.0 * np.eye(BIN_COUNT)[[1, 0, 2, 3]].ravel()
    boxes, logits = [], []
    for stride in STRIDES:
        class_kernel = np.zeros((CLASS_COUNT, 3, 1, 1))
        class_kernel[5, 0] = (10 + stride / 8) / 255
        boxes.append(op("Conv", "x", np.zeros_like(class_kernel), box_bias, strides=[stride] * 2))
        logits.append(op("Conv", "x", class_kernel, np.full(CLASS_COUNT, -10.0), strides=[stride] * 2))

    def concatenate_levels(names):
        return op("Concat", *(op("Reshape", name, [0, 0, -1]) for name in names), axis=2)

    if concatenates_branches_first:
        output = concatenate_levels([op("Concat", *pair, axis=1) for pair in zip(boxes, logits)])
    else:
        output = op("Concat", concatenate_levels(boxes), concatenate_levels(logits), axis=1)
    values = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("x", output)]
    return helper.make_model(helper.make_graph(op.nodes, "head", *values, op.constants))


@pytest.mark.parametrize("concatenates_branches_first", [True, False])
def test_replace_decoding_decodes_distances_from_cell_center(concatenates_branches_first):
    network, decode = replace_decoding(create_head(concatenates_branches_first), STRIDES, CLASS_COUNT)
    info = ModelInfo(tuple("abcdefghijklmnop"), (64, 32), "test")
    images = np.zeros((1, 32, 64, 3), np.uint8)
    images[0, 16, 32] = 255
    candidates = load_graph(assemble_model(network, decode, info, (1, "height", "width", 3)), "head")(images)
    # The cell centers are (40, 24) at stride 16, and (36, 20) at stride 8.
    expected = np.array([[24, 24, 72, 72, 0.8808, 5], [28, 20, 52, 44, 0.7311, 5]])
    assert candidates[0, :2] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("strides", "class_count"), [((8, 16, 32), CLASS_COUNT), (STRIDES, 3)])
def test_replace_decoding_returns_none_for_other_head(strides, class_count):
    assert replace_decoding(create_head(True), strides, class_count) is None
