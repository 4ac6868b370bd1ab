"""Importer for YOLOv7 ONNX exports made with --grid. YOLOv5 and slim-neck have the same layout."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Sequence

import numpy as np
import onnx

from edgeyolo_core.export.assemble import RgbNormalization
from edgeyolo_core.export.importers.graph_rewrites import truncate_graph
from edgeyolo_core.export.importers.source_model import SourceModel
from edgeyolo_core.export.importers.wrapping import ModelLayout, wrap_source_model
from edgeyolo_core.model_file.format import get_dimensions
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates, build_xyxy

_EXPORT_HINT = (
    "Export it in YOLOv7's directory, without --end2end or --include-nms: "
    "python export.py --weights MODEL.pt --grid --simplify --img-size 640 640"
)
_RAW_OUTPUT_RANK = 5


def import_yolov7(path: Path, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None) -> onnx.ModelProto:
    """Convert the YOLOv7 export at `path`. `classes` and `size_wh` override its class names and input size.

    Raises:
        UserError: The file is not a supported export, or the model fails verification.
    """
    source = SourceModel.read(path, "YOLOv7", _EXPORT_HINT)
    source.reject_embedded_nms()
    # Some versions output each level's raw feature map as well as the decoded boxes.
    decoded_names = [
        value.name for value in source.model.graph.output if len(get_dimensions(value)) != _RAW_OUTPUT_RANK
    ]
    if not decoded_names:
        raise source.create_error("has only each level's raw output, and not the anchors that decode it")
    truncate_graph(source.model.graph, decoded_names)
    layout = ModelLayout(partial(_parse_outputs, source), _decode_candidates, RgbNormalization(), anchors_per_cell=3)
    return wrap_source_model(source, layout, classes, size_wh)


def _parse_outputs(source: SourceModel, outputs: Sequence[np.ndarray], size_wh: tuple[int, int]) -> np.ndarray:
    if len(outputs) != 1 or outputs[0].ndim != 3 or outputs[0].shape[2] < 6:
        raise source.create_shape_error(outputs, size_wh, "(batch, boxes, 5 + classes)")
    predictions = outputs[0][0]
    if predictions.shape[1] == 6:
        predictions[:, 5] = 1
    return predictions


def _decode_candidates(class_count: int, op: GraphBuilder, output_names: Sequence[str]) -> str:
    (rows,) = output_names
    xyxy = build_xyxy(op, op.slice_columns(rows, 0, 2), op.slice_columns(rows, 2, 4))
    objectness = op.slice_columns(rows, 4, 5)
    if class_count == 1:
        # With one class there is no classification loss, so that column is untrained.
        return build_candidates(op, xyxy, objectness)
    return build_candidates(op, xyxy, op.slice_columns(rows, 5, 5 + class_count), objectness)
