"""Importer for YOLOX ONNX exports, with or without box decoding in the graph."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Sequence

import numpy as np
import onnx

from edgeyolo_core.export.assemble import IMAGENET_NORMALIZATION, build_cell_grid
from edgeyolo_core.export.importers.source_model import SourceModel
from edgeyolo_core.export.importers.wrapping import ModelLayout, wrap_source_model
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates, build_xyxy

_STRIDES = (8, 16, 32)
_EXPORT_HINT = "Export it with YOLOX's tools/export_onnx.py."
# An undecoded box size is log(size / stride). A larger median indicates sizes in pixels.
_MAX_MEDIAN_LOG_SIZE = 6


def import_yolox(path: Path, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None) -> onnx.ModelProto:
    """Convert the YOLOX export at `path`. `classes` and `size_wh` override its class names and input size.

    Raises:
        UserError: The file is not a supported export, or the model fails verification.
    """
    source = SourceModel.read(path, "YOLOX", _EXPORT_HINT)
    source.reject_embedded_nms()
    if len(source.model.graph.output) != 1:
        raise source.create_error("does not have YOLOX's layout, with one output")
    # The only Exp in YOLOX decodes box sizes.
    is_decoded = any(node.op_type == "Exp" for node in source.model.graph.node)
    layout = ModelLayout(
        partial(_parse_outputs, source, is_decoded),
        partial(_decode_candidates, is_decoded),
        normalization=None,
        legacy_normalization=IMAGENET_NORMALIZATION,
    )
    return wrap_source_model(source, layout, classes, size_wh)


def _parse_outputs(
    source: SourceModel, is_decoded: bool, outputs: Sequence[np.ndarray], size_wh: tuple[int, int]
) -> np.ndarray:
    (output,) = outputs
    width, height = size_wh
    grid = np.array(
        [(x, y, stride) for stride in _STRIDES for y in range(height // stride) for x in range(width // stride)]
    )
    if output.ndim != 3 or output.shape[1] != len(grid) or output.shape[2] < 6:
        raise source.create_shape_error(outputs, size_wh, f"({len(output)}, {len(grid)}, 5 + classes)")
    predictions = output[0]
    if not is_decoded:
        if np.median(predictions[:, 2:4]) > _MAX_MEDIAN_LOG_SIZE:
            raise source.create_value_error()
        predictions[:, :2] = (predictions[:, :2] + grid[:, :2]) * grid[:, 2:]
        predictions[:, 2:4] = np.exp(predictions[:, 2:4]) * grid[:, 2:]
    return predictions


def _decode_candidates(is_decoded: bool, class_count: int, op: GraphBuilder, output_names: Sequence[str]) -> str:
    (rows,) = output_names
    center = op.slice_columns(rows, 0, 2)
    size = op.slice_columns(rows, 2, 4)
    if not is_decoded:
        grid = build_cell_grid(op, _STRIDES)
        stride = op.slice_columns(grid, 2, 3)
        center = op("Mul", op("Add", center, op.slice_columns(grid, 0, 2)), stride)
        size = op("Mul", op("Exp", size), stride)
    xyxy = build_xyxy(op, center, size)
    return build_candidates(op, xyxy, op.slice_columns(rows, 5, 5 + class_count), op.slice_columns(rows, 4, 5))
