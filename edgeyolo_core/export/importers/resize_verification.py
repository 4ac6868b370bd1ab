"""Verification of a model at an input size that its fixed-size source cannot run.

With every padded kernel reduced to 1x1, a cell no longer depends on its neighbors, only on its own pixels and, through
attention and global pooling, on averages over the image. Doubling the width of an image of flat blocks changes
neither. So the reduced model must then predict each box of the reduced source twice, each in its own cell. A reshape
that mixes up cells, or a wrong grid, fails this even if it runs.
"""

from __future__ import annotations

import copy
from typing import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeyolo_core.export.verification import Reference, verify_outputs


def make_kernels_pointwise(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` whose padded convolutions and pools are 1x1, with the same response to a flat image."""
    model = copy.deepcopy(model)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    # torch deduplicates equal weights with Identity nodes.
    aliases = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    for node in graph.node:
        attributes = {item.name: item for item in node.attribute}
        if node.op_type not in ("Conv", "MaxPool", "AveragePool") or "pads" not in attributes:
            continue
        if not any(attributes["pads"].ints):
            continue
        if node.op_type == "Conv":
            kernel = constants.get(aliases.get(node.input[1], node.input[1]))
            if kernel is None:
                continue
            node.input[1] = f"{node.output[0]}/pointwise_kernel"
            summed_kernel = numpy_helper.to_array(kernel).sum((2, 3), keepdims=True)
            graph.initializer.append(numpy_helper.from_array(summed_kernel, node.input[1]))
        for name in attributes.keys() & {"pads", "dilations", "ceil_mode", "kernel_shape"}:
            node.attribute.remove(attributes[name])
        node.attribute.append(helper.make_attribute("kernel_shape", [1, 1]))
    return model


def verify_at_double_width(
    model: onnx.ModelProto,
    pointwise_reference: Reference,
    size_wh: tuple[int, int],
    strides: Sequence[int],
    anchors_per_cell: int,
) -> None:
    """Raise `UserError` unless `model` generalizes its source to twice the width.

    Args:
        model: A model with a dynamic input size.
        pointwise_reference: Runs the source after `make_kernels_pointwise`.
        size_wh: The source's input size.
        strides: The strides of the levels, in the order of the source's predictions.
        anchors_per_cell: The number of consecutive grids in each level.
    """
    width, height = size_wh
    block_size = max(strides)
    blocks = np.random.RandomState(0).randint(0, 256, (1, height // block_size, width // block_size, 3), dtype=np.uint8)
    images = blocks.repeat(block_size, 1).repeat(block_size, 2)
    (predictions,) = pointwise_reference(images)
    offsets = np.cumsum([anchors_per_cell * (height // stride) * (width // stride) for stride in strides])
    levels = []
    for stride, level in zip(strides, np.split(predictions, offsets)):
        cells = level.reshape(-1, width // stride, level.shape[1]).repeat(2, 1)
        columns = np.arange(cells.shape[1])
        cells[..., 0] += (columns - columns // 2) * stride
        levels.append(cells.reshape(-1, level.shape[1]))
    verify_outputs(make_kernels_pointwise(model), images.repeat(2, 2), np.concatenate(levels)[None])
