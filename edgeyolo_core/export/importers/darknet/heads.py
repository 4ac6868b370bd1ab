"""Parsing of Darknet's [yolo] layers, and decoding of their boxes."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from edgeyolo_core.common.settings import MAX_CLASSES
from edgeyolo_core.export.assemble import build_cell_grid
from edgeyolo_core.export.importers.darknet.cfg import Section
from edgeyolo_core.model_file.graph_builder import GraphBuilder, build_candidates, build_xyxy

# From Darknet's nms_kind to the model file's.
_NMS_KINDS = {"default": "iou", "greedynms": "diou", "diounms": "diou"}


class YoloHead(NamedTuple):
    """The decoding parameters of one [yolo] layer. `anchors_wh` holds its masked anchors, in input pixels."""

    tensor_name: str
    stride: int
    anchors_wh: np.ndarray
    class_count: int
    scale_xy: float
    new_coords: bool
    nms_kind: str


def parse_head(
    section: Section,
    tensor_name: str,
    channels: int,
    stride: int,
    has_sigmoid: bool,
    previous_heads: Sequence[YoloHead],
) -> YoloHead:
    """Parse and validate a [yolo] section.

    Args:
        section: The [yolo] section.
        tensor_name: The name of the layer's input feature map.
        channels: The channel count of that feature map.
        stride: Its stride, in input pixels.
        has_sigmoid: Whether it is the output of a logistic activation.
        previous_heads: The earlier [yolo] layers, whose `classes` and `new_coords` must match.

    Raises:
        UserError: A value is invalid, unsupported or inconsistent with the other arguments.
    """
    class_count = section.get_integer("classes", 20)
    anchor_count = section.get_integer("num", 1)
    anchor_values = section.get_floats("anchors")
    if class_count > MAX_CLASSES:
        raise section.create_error(f"exceeds the limit of {MAX_CLASSES:,}. Train with fewer classes.", "classes")
    if len(anchor_values) < 2 * anchor_count:
        raise section.create_error(
            f"has {len(anchor_values)} numbers, but num={anchor_count} needs {2 * anchor_count}. Fix anchors= or num=.",
            "anchors",
        )
    mask = section.get_integers("mask", list(range(anchor_count)))
    if not all(0 <= index < anchor_count for index in mask):
        raise section.create_error(
            f"must be from 0 to {anchor_count - 1}, since num={anchor_count}. Fix mask= or num=.", "mask"
        )
    expected_channels = len(mask) * (5 + class_count)
    if channels != expected_channels:
        raise section.create_error(
            f"needs filters={expected_channels} in the previous layer, for {len(mask)} anchors, but has {channels}. "
            "Use the cfg that the model was trained with.",
            "classes",
        )
    new_coords = section.get_flag("new_coords")
    if new_coords and not has_sigmoid:
        raise section.create_error("needs activation=logistic in the previous convolution.", "new_coords")
    if any((head.class_count, head.new_coords) != (class_count, new_coords) for head in previous_heads):
        raise section.create_error("must have the same classes= and new_coords= as the first [yolo].")
    nms_kind = section.get_choice("nms_kind", _NMS_KINDS, "default")
    # greedynms hard-codes this exponent of the DIoU penalty.
    if nms_kind == "diounms" and section.get_float("beta_nms", 0.6) != 0.6:
        raise section.create_error("is not supported. Set it to 0.6, which needs no retraining.", "beta_nms")
    anchors_wh = np.reshape(anchor_values[: 2 * anchor_count], (anchor_count, 2))[mask]
    scale_xy = section.get_float("scale_x_y", 1.0)
    return YoloHead(tensor_name, stride, anchors_wh, class_count, scale_xy, new_coords, _NMS_KINDS[nms_kind])


def decode_heads(heads: Sequence[YoloHead], op: GraphBuilder, output_names: Sequence[str]) -> str:
    """Append nodes to `op` that decode `output_names`, one feature map for each of `heads`, into candidates."""
    return op("Concat", *(_decode_head(head, op, name) for head, name in zip(heads, output_names)), axis=1)


def _decode_head(head: YoloHead, op: GraphBuilder, output_name: str) -> str:
    anchor_count = len(head.anchors_wh)
    column_count = 5 + head.class_count
    by_cell = op("Transpose", op("Reshape", output_name, [0, anchor_count * column_count, -1]), perm=[0, 2, 1])
    rows = op("Reshape", by_cell, [0, -1, column_count])

    offset = op("Reshape", op.slice_columns(rows, 0, 2), [0, -1, anchor_count, 2])
    size = op("Reshape", op.slice_columns(rows, 2, 4), [0, -1, anchor_count, 2])
    if head.new_coords:
        size = op("Mul", op("Mul", size, size), 4 * head.anchors_wh[None, None])
    else:
        offset = op("Sigmoid", offset)
        size = op("Mul", op("Exp", size), head.anchors_wh[None, None])
    cell_xy = op.slice_columns(build_cell_grid(op, (head.stride,)), 0, 2)
    cell_origin = op("Sub", op("Unsqueeze", cell_xy, [2]), (head.scale_xy - 1) / 2)
    center = op("Mul", op("Add", op("Mul", offset, head.scale_xy), cell_origin), float(head.stride))
    xyxy = build_xyxy(op, op("Reshape", center, [0, -1, 2]), op("Reshape", size, [0, -1, 2]))
    class_scores = op.slice_columns(rows, 5, column_count)
    objectness = op.slice_columns(rows, 4, 5)
    return build_candidates(op, xyxy, class_scores, objectness, apply_sigmoid=not head.new_coords)
