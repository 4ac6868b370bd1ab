"""Rewrites a graph that was exported for one input shape, so that it accepts any batch size and image size.

Shapes are inferred twice: for the exported input shape, and for one whose batch size, height and width are each
multiplied by a different prime. The ratio of an axis's two sizes then identifies the input axes that it depends on.
"""

from __future__ import annotations

import copy
import math
from typing import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.export.importers.static_graph import ShapeTable, fold_constants
from edgeyolo_core.model_file.graph_builder import GraphBuilder
from edgeyolo_core.model_file.graph_partition import remove_unused_nodes

_BATCH, _HEIGHT, _WIDTH = 3, 5, 7
_CELLS = _HEIGHT * _WIDTH
_BROADCASTING_OPERATORS = ("Add", "Sub", "Mul", "Div")


def make_shapes_dynamic(
    network: onnx.ModelProto, batch_size: int, size_wh: tuple[int, int], strides: Sequence[int], dynamic_size: bool
) -> onnx.ModelProto:
    """Return a copy of `network` whose reshapes, resizes and cell grids follow its input shape.

    The caller must verify the result.

    Args:
        network: A graph at `OPSET`, with one NCHW input.
        batch_size: The batch size that it was exported for.
        size_wh: The input size that it was exported for.
        strides: The strides of its feature pyramid, in ascending order.
        dynamic_size: False makes only the batch size dynamic.

    Raises:
        ValueError: The graph has a constant shape or a constant tensor that cannot be generalized.
    """
    model = copy.deepcopy(network)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    input_shape = [batch_size, 3, size_wh[1], size_wh[0]]
    input_ratios = [_BATCH, 1, _HEIGHT, _WIDTH] if dynamic_size else [_BATCH, 1, 1, 1]
    nodes, shapes = fold_constants(graph, input_shape, constants)
    rewriter = _ShapeRewriter(graph.input[0].name, input_ratios, strides, shapes, constants)
    for node in nodes:
        rewriter.append_node(node)
    inputs = [helper.make_tensor_value_info(graph.input[0].name, TensorProto.FLOAT, ("batch", 3, "height", "width"))]
    outputs = [helper.make_tensor_value_info(value.name, TensorProto.FLOAT, None) for value in graph.output]
    op = rewriter.op
    graph.CopyFrom(helper.make_graph(op.nodes, graph.name, inputs, outputs, [*constants.values(), *op.constants]))
    remove_unused_nodes(graph)
    return model


class _ShapeRewriter:
    """Appends the nodes of a static graph to `op`, with their shape-dependent constants replaced."""

    def __init__(
        self,
        input_name: str,
        input_ratios: Sequence[int],
        strides: Sequence[int],
        shapes: ShapeTable,
        constants: dict[str, TensorProto],
    ) -> None:
        self.op = op = GraphBuilder("dynamic/")
        self._strides = strides
        self._shapes = shapes
        self._constants = constants
        batch_size, _, self._height, self._width = input_shape = shapes.get_shape(input_name)
        self._scaled_shapes = ShapeTable(input_name, np.multiply(input_shape, input_ratios).tolist(), constants)
        # Every valid input size is a multiple of the largest stride, so that is the unit of height and width.
        units = [1, 1, strides[-1], strides[-1]]
        sizes = op("Div", op("Shape", input_name), units)
        self._static_sizes = {_BATCH: batch_size, _HEIGHT: self._height // units[2], _WIDTH: self._width // units[3]}
        self._dynamic_sizes = {
            prime: op("Gather", sizes, [axis]) for prime, axis in ((_BATCH, 0), (_HEIGHT, 2), (_WIDTH, 3))
        }

    def append_node(self, node: onnx.NodeProto) -> None:
        """Rewrite `node` in place and append it. Its producers must have been appended."""
        if node.op_type == "Reshape":
            self._rewrite_reshape(node)
        elif node.op_type in _BROADCASTING_OPERATORS and not self._constants.keys().isdisjoint(node.input):
            self._rewrite_constant_operand(node)
        else:
            if node.op_type == "Resize" and len(node.input) == 4:
                self._replace_sizes_with_scales(node)
            self._scaled_shapes.infer_outputs(node)
        self.op.nodes.append(node)

    def _get_ratios(self, name: str) -> list[int]:
        shapes = zip(self._scaled_shapes.get_shape(name), self._shapes.get_shape(name))
        ratios = [divmod(scaled_size, size) for scaled_size, size in shapes]
        if any(remainder or (_BATCH * _CELLS) % ratio for ratio, remainder in ratios):
            raise ValueError(f"the shape of its tensor {name!r:.60} is not proportional to the input's")
        return [ratio for ratio, _ in ratios]

    def _set_ratios(self, name: str, ratios: Sequence[int]) -> None:
        self._scaled_shapes.set_shape(name, np.multiply(self._shapes.get_shape(name), ratios).tolist())

    def _build_size(self, static_size: int, ratio: int) -> str | list[int]:
        """Return the one-element tensor that equals `static_size` for the exported shape, and scales by `ratio`."""
        primes = [prime for prime in self._static_sizes if ratio % prime == 0]
        coefficient, remainder = divmod(static_size, math.prod(self._static_sizes[prime] for prime in primes))
        if remainder:
            raise ValueError(f"an axis of size {static_size} has no integer size at other input sizes")
        size: str | list[int] = [coefficient]
        for prime in primes:
            size = self.op("Mul", self._dynamic_sizes[prime], size)
        return size

    def _rewrite_reshape(self, node: onnx.NodeProto) -> None:
        input_shape = self._shapes.get_shape(node.input[0])
        input_ratios = self._get_ratios(node.input[0])
        shape = self._shapes.get_shape(node.output[0])
        ratios = _assign_reshape_ratios(input_shape, input_ratios, shape, self._width / self._height)
        if ratios is None:
            raise ValueError(f"its Reshape {node.name!r:.60}, from {input_shape} to {shape}, is ambiguous")
        self._set_ratios(node.output[0], ratios)
        axes = list(zip(shape, ratios))
        sizes = [self._build_size(*axis) for axis in axes]
        # A constant target is preferred, in which 0 copies the input's size and -1 is inferred.
        input_axes = list(zip(input_shape, input_ratios))
        target = [
            size if ratio == 1 else 0 if input_axes[index : index + 1] == [(size, ratio)] else -1
            for index, (size, ratio) in enumerate(axes)
        ]
        node.input[1] = self.op.add_constant(target) if target.count(-1) <= 1 else self.op("Concat", *sizes, axis=0)

    def _replace_sizes_with_scales(self, node: onnx.NodeProto) -> None:
        scales = np.divide(self._shapes.get_shape(node.output[0]), self._shapes.get_shape(node.input[0]))
        name = f"{node.output[0]}/scales"
        self._constants[name] = numpy_helper.from_array(scales.astype(np.float32), name)
        node.input[2:] = [name]

    def _rewrite_constant_operand(self, node: onnx.NodeProto) -> None:
        index = int(node.input[1] in self._constants)
        rank = len(self._shapes.get_shape(node.output[0]))
        ratios = self._get_ratios(node.input[1 - index])
        ratios = [1] * (rank - len(ratios)) + ratios
        self._set_ratios(node.output[0], ratios)
        values = numpy_helper.to_array(self._constants[node.input[index]])
        values = values.reshape((1,) * (rank - values.ndim) + values.shape)
        if all(size == 1 or ratio == 1 for size, ratio in zip(values.shape, ratios)):
            return
        if ratios[0] == _BATCH:
            values = values[:1]
        if _CELLS in ratios:
            node.input[index] = self._build_pyramid_grid(values, ratios.index(_CELLS))
        elif _HEIGHT in ratios and ratios[ratios.index(_HEIGHT) + 1 :][:1] == [_WIDTH]:
            node.input[index] = self._build_level_grid(values, ratios.index(_HEIGHT))
        else:
            node.input[index] = self.op.add_constant(values)

    def _build_pyramid_grid(self, values: np.ndarray, axis: int) -> str:
        """Return the tensor that generalizes `values`, whose `axis` enumerates the cells of all levels."""
        level_shapes = [(self._height // stride, self._width // stride) for stride in self._strides]
        *offsets, cell_count = np.cumsum([math.prod(shape) for shape in level_shapes])
        if values.shape[axis] != cell_count:
            raise ValueError(f"a constant of shape {values.shape} does not have one value for each cell")
        leading, trailing = values.shape[:axis], values.shape[axis + 1 :]
        levels = [
            self._build_level_grid(level.reshape(*leading, *shape, *trailing), axis)
            for level, shape in zip(np.split(values, offsets, axis), level_shapes)
        ]
        return self.op("Concat", *(self.op("Reshape", level, [*leading, -1, *trailing]) for level in levels), axis=axis)

    def _build_level_grid(self, values: np.ndarray, row_axis: int) -> str:
        """Return the tensor that generalizes `values`, an affine function of its `row_axis` and the next axis."""
        op = self.op
        origin = values.take([0], row_axis).take([0], row_axis + 1)
        grid = op.add_constant(origin)
        expected = origin
        for axis, other_axis, ratio in ((row_axis, row_axis + 1, _HEIGHT), (row_axis + 1, row_axis, _WIDTH)):
            if values.shape[axis] == 1:
                raise ValueError(f"a constant of shape {values.shape} has too few cells to extrapolate")
            step = values.take([1], axis).take([0], other_axis) - origin
            index_shape = [-1] + [1] * (values.ndim - axis - 1)
            expected = expected + step * np.arange(values.shape[axis]).reshape(index_shape)
            indices = op("Range", 0, op("Gather", self._build_size(values.shape[axis], ratio), 0), 1)
            grid = op(
                "Add", grid, op("Mul", op("Cast", op("Reshape", indices, index_shape), to=TensorProto.FLOAT), step)
            )
        if not np.allclose(values, expected):
            raise ValueError(f"a constant of shape {values.shape} is not a grid of cell coordinates")
        return grid


def _assign_reshape_ratios(
    input_shape: Sequence[int], input_ratios: Sequence[int], shape: Sequence[int], aspect_ratio: float
) -> list[int] | None:
    """Return the ratios of the axes of a Reshape's output `shape`, or None if several assignments are plausible.

    `aspect_ratio` is the image's width divided by its height.
    """
    ratios = [1] * len(shape)
    if input_ratios[0] % _BATCH == 0:
        ratios[0] = _BATCH
    for input_axes, axes in _group_reshape_axes(input_shape, shape):
        ratio = math.prod(input_ratios[axis] for axis in input_axes)
        ratio //= math.gcd(ratio, _BATCH)
        if ratio == 1:
            continue
        # Area attention moves a constant number of image bands into the batch axis, which leaves one axis of cells.
        axes = [axis for axis in axes if axis > 0] or axes
        if len(axes) == 1:
            ratios[axes[0]] *= ratio
        elif len(axes) == 2 and ratio == _CELLS and math.isclose(shape[axes[1]] / shape[axes[0]], aspect_ratio):
            ratios[axes[0]], ratios[axes[1]] = _HEIGHT, _WIDTH
        else:
            return None
    return ratios if math.prod(ratios) == math.prod(input_ratios) else None


def _group_reshape_axes(input_shape: Sequence[int], shape: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Return the smallest groups of input and output axes that hold the same elements. Axes of size 1 are omitted."""
    input_counts, counts = np.cumprod(input_shape), np.cumprod(shape)
    boundaries = np.union1d(np.intersect1d(input_counts, counts), [1]).tolist()

    def select_axes(sizes: Sequence[int], totals: np.ndarray, start: int, end: int) -> list[int]:
        return [axis for axis, size in enumerate(sizes) if size > 1 and start < totals[axis] <= end]

    return [
        (select_axes(input_shape, input_counts, start, end), select_axes(shape, counts, start, end))
        for start, end in zip(boundaries, boundaries[1:])
    ]
