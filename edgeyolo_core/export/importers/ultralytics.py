"""Importer for Ultralytics ONNX detection exports, with the standard head or the end-to-end (NMS-free) head."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from edgeyolo_core.export.assemble import RgbNormalization
from edgeyolo_core.export.importers.graph_rewrites import truncate_graph
from edgeyolo_core.export.importers.source_model import SourceModel
from edgeyolo_core.export.importers.ultralytics_head import replace_decoding
from edgeyolo_core.export.importers.wrapping import (
    DEFAULT_SIZE_WH,
    ModelLayout,
    decode_xyxy_candidates,
    parse_xyxy_outputs,
    wrap_source_model,
)
from edgeyolo_core.export.verification import create_probe_images
from edgeyolo_core.model_file.format import set_dimensions
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates, build_xyxy

_EXPORT_HINT = "Export a YOLO detection model: yolo export model=MODEL.pt format=onnx"
_MAX_COMPARED_DETECTIONS = 100
_ZERO_THRESHOLD_NAME = "selection/zero_threshold"


def import_ultralytics(path: Path, classes: tuple[str, ...] | None, size_wh: tuple[int, int] | None) -> onnx.ModelProto:
    """Convert the Ultralytics export at `path`. `classes` and `size_wh` override its metadata.

    Raises:
        UserError: The file is not a supported detection export, or the model fails verification.
    """
    source = SourceModel.read(path, "Ultralytics YOLO", _EXPORT_HINT)
    task = source.get_metadata("task")
    if task not in (None, "detect"):
        raise source.create_error(f"is for the task {task!r:.60}, and only 'detect' is supported")
    layout = ModelLayout(
        partial(_parse_outputs, source),
        _decode_candidates,
        RgbNormalization(),
        default_wh=_get_default_size(source),
        replace_decoding=replace_decoding,
    )
    has_nms = source.find_nms_node() is not None
    if has_nms or any(node.op_type == "TopK" for node in source.model.graph.node):
        _remove_selection(source, layout.default_wh)
        nms_kind = "iou" if has_nms else "none"
        layout = replace(layout, parse_outputs=parse_xyxy_outputs, decode=decode_xyxy_candidates, nms_kind=nms_kind)
    return wrap_source_model(source, layout, classes, size_wh)


def _get_default_size(source: SourceModel) -> tuple[int, int]:
    _, fixed_wh = source.get_input_shape()
    if fixed_wh:
        return fixed_wh
    size_hw = source.parse_metadata_literal("imgsz")
    if (
        isinstance(size_hw, (list, tuple))
        and len(size_hw) == 2
        and all(type(side) is int and side > 0 for side in size_hw)
    ):
        return size_hw[1], size_hw[0]
    return DEFAULT_SIZE_WH


def _remove_selection(source: SourceModel, size_wh: tuple[int, int]) -> None:
    """Truncate the graph before it splits rows of xyxy and class scores and selects detections, by NMS or by score.

    The model file's own TopK and the host's NMS replace that selection. The truncated graph must still output the
    selected detections.
    """
    graph = source.model.graph
    producers = {name: node for node in graph.node for name in node.output}
    node = next((node for node in graph.node if node.op_type in ("ReduceMax", "TopK")), None)
    while node and node.op_type not in ("Split", "Slice"):
        node = producers.get(node.input[0]) if node.input else None
    # An embedded confidence threshold would leave no detection of the probe image to compare.
    float_names = {tensor.name for tensor in graph.initializer if tensor.data_type == tensor.FLOAT}
    graph.initializer.append(numpy_helper.from_array(np.zeros((), np.float32), _ZERO_THRESHOLD_NAME))
    for comparison in graph.node:
        if comparison.op_type == "Greater" and comparison.input[-1] in float_names:
            comparison.input[-1] = _ZERO_THRESHOLD_NAME
    source.check_input_size(size_wh)
    batch_size = source.get_input_shape()[0] or 1
    network_input = create_probe_images(batch_size, size_wh).transpose(0, 3, 1, 2) / np.float32(255)
    # OpenVINO cannot load the padding of the NMS output if the batch size is symbolic.
    static_model = copy.deepcopy(source.model)
    set_dimensions(static_model.graph.input[0], network_input.shape)
    outputs = source.load_runner(static_model)(network_input)
    if not node or len(outputs) != 1 or outputs[0].shape[2:] != (6,):
        raise source.create_shape_error(
            outputs, size_wh, "(batch, 300, 6), selected from rows of xyxy and class scores"
        )
    # NMS pads its output with rows of zeros.
    detections = outputs[0][0][outputs[0][0, :, 4] > 0][:_MAX_COMPARED_DETECTIONS]
    truncate_graph(graph, [node.input[0]])
    (rows,) = source.load_runner(source.model)(network_input)
    if not len(detections) or rows.ndim != 3 or rows.shape[2] <= 4 + detections[:, 5].max():
        raise source.create_value_error()
    for detection in detections:
        columns = [0, 1, 2, 3, 4 + int(detection[5])]
        if not np.isclose(rows[0][:, columns], detection[:5], rtol=1e-3, atol=1e-3).all(1).any():
            raise source.create_value_error()


def _parse_outputs(source: SourceModel, outputs: Sequence[np.ndarray], size_wh: tuple[int, int]) -> np.ndarray:
    output = outputs[0]
    # Every head has at least this many cells, which distinguishes the cell axis from the class axis.
    min_cell_count = (size_wh[0] // 16) * (size_wh[1] // 16)
    if len(outputs) != 1 or output.ndim != 3 or output.shape[1] < 5 or output.shape[2] < min_cell_count:
        raise source.create_shape_error(outputs, size_wh, "(batch, 4 + classes, boxes); for YOLOv5, use --from yolov7")
    # The head has no objectness, so column 4 is 1.
    return np.insert(output[0].T, 4, 1, axis=1)


def _decode_candidates(class_count: int, op: GraphBuilder, output_names: Sequence[str]) -> str:
    rows = op("Transpose", output_names[0], perm=[0, 2, 1])
    xyxy = build_xyxy(op, op.slice_columns(rows, 0, 2), op.slice_columns(rows, 2, 4))
    return build_candidates(op, xyxy, op.slice_columns(rows, 4, 4 + class_count))
