"""A graph that was built for one input shape must, once rewritten, equal the same graph built for another."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.export.importers.dynamic_shapes import make_shapes_dynamic
from edgeyolo_core.export.lint import lint_for_tensorrt
from edgeyolo_core.model_file.graph_builder import GraphBuilder

STRIDES = (8, 16)


def create_network(build_output, batch, width, height):
    op = GraphBuilder()
    output = build_output(op, batch, width, height)
    graph = helper.make_graph(
        op.nodes,
        "network",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, (batch, 3, height, width))],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
        op.constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


def build_feature_map(op, stride, channel_count=16):
    kernel = np.random.RandomState(0).randn(channel_count, 3, 1, 1)
    return op("Conv", "images", kernel, strides=[stride, stride])


def build_attention(op, batch, width, height, area_count=1):
    """With the exported size, the cell count equals the channel count."""
    features = build_feature_map(op, 8)
    rows = op("Transpose", op("Reshape", features, [batch, 16, -1]), perm=[0, 2, 1])
    rows = op("Reshape", rows, [batch * area_count, width * height // 64 // area_count, 2, 8])
    heads = op("Transpose", rows, perm=[0, 2, 1, 3])
    weights = op("Softmax", op("MatMul", heads, op("Transpose", heads, perm=[0, 1, 3, 2])), axis=3)
    rows = op("Transpose", op("MatMul", weights, heads), perm=[0, 2, 1, 3])
    return op(
        "Add", features, op("Transpose", op("Reshape", rows, [batch, height // 8, width // 8, 16]), perm=[0, 3, 1, 2])
    )


def build_area_attention(op, batch, width, height):
    return build_attention(op, batch, width, height, area_count=2)


def build_resize_to_constant_size(op, batch, width, height):
    return op("Resize", build_feature_map(op, 16), "", "", [batch, 16, height // 8, width // 8], mode="nearest")


def build_computed_reshape(op, batch, width, height):
    features = build_feature_map(op, 8)
    half_channel_count = op("Div", op("Gather", op("Shape", features), [1]), 2)
    return op("Reshape", features, op("Concat", [batch, 2], half_channel_count, [-1], axis=0))


def build_anchor_grid(op, batch, width, height):
    """YOLOv5's and YOLOv7's decoding of one level: a cell grid and anchor sizes, both expanded to each cell."""
    shape = (3, height // 8, width // 8)
    level = op("Transpose", op("Reshape", build_feature_map(op, 8, 6), [batch, 3, 2, *shape[1:]]), perm=[0, 1, 3, 4, 2])
    grid = np.indices(shape)[:0:-1].transpose(1, 2, 3, 0)[None] * 8 - 4.0
    anchors = np.broadcast_to(np.reshape([10.0, 13, 16, 30, 33, 23], (1, 3, 1, 1, 2)), grid.shape)
    return op("Reshape", op("Add", grid, op("Mul", level, anchors)), [batch, -1, 2])


def build_pyramid_grid(op, batch, width, height):
    """PP-YOLOE's decoding: constants with one row for each cell of all levels."""
    levels = [op("Reshape", build_feature_map(op, stride, 2), [batch, 2, -1]) for stride in STRIDES]
    cells = np.array([(x + 0.5, y + 0.5, s) for s in STRIDES for y in range(height // s) for x in range(width // s)])
    rows = op("Transpose", op("Concat", *levels, axis=2), perm=[0, 2, 1])
    return op("Mul", op("Sub", cells[:, :2], rows), cells[:, 2:])


def build_window_partition(op, batch, width, height):
    return op("Reshape", build_feature_map(op, 8), [batch, 16, height // 16, 2, width // 16, 2])


def build_position_embedding(op, batch, width, height):
    return op("Add", build_feature_map(op, 8), np.random.RandomState(0).randn(16, height // 8, width // 8))


def build_constant_padding(op, batch, width, height):
    return op("Reshape", op("Pad", build_feature_map(op, 8), [0, 0, 0, 0, 0, 0, 2, 2]), [batch, 16, -1])


@pytest.mark.parametrize(
    "build_output",
    [
        build_attention,
        build_area_attention,
        build_resize_to_constant_size,
        build_computed_reshape,
        build_anchor_grid,
        build_pyramid_grid,
    ],
)
@pytest.mark.parametrize("exported_batch", [1, 2])
def test_make_shapes_dynamic_matches_graph_built_for_other_shape(build_output, exported_batch):
    network = create_network(build_output, exported_batch, 32, 32)
    dynamic = make_shapes_dynamic(network, exported_batch, (32, 32), STRIDES, dynamic_size=True)
    images = np.random.RandomState(1).rand(3, 3, 48, 80).astype(np.float32)
    expected = load_graph(create_network(build_output, 3, 80, 48), "expected")(images)
    np.testing.assert_allclose(load_graph(dynamic, "actual")(images), expected, rtol=1e-4, atol=1e-4)
    assert lint_for_tensorrt(dynamic) == []


@pytest.mark.parametrize(
    ("build_output", "message"),
    [
        (build_window_partition, r"from \[1, 16, 4, 4\] to \[1, 16, 2, 2, 2, 2\], is ambiguous"),
        (build_position_embedding, "is not a grid of cell coordinates"),
        (build_constant_padding, "is not proportional"),
    ],
)
def test_make_shapes_dynamic_changes_only_batch_of_size_dependent_graph(build_output, message):
    network = create_network(build_output, 1, 32, 32)
    with pytest.raises(ValueError, match=message):
        make_shapes_dynamic(network, 1, (32, 32), STRIDES, dynamic_size=True)
    dynamic = make_shapes_dynamic(network, 1, (32, 32), STRIDES, dynamic_size=False)
    images = np.random.RandomState(1).rand(2, 3, 32, 32).astype(np.float32)
    expected = load_graph(create_network(build_output, 2, 32, 32), "expected")(images)
    np.testing.assert_allclose(load_graph(dynamic, "actual")(images), expected, rtol=1e-4, atol=1e-4)
