"""Draws bounding boxes and labels on images."""

from __future__ import annotations

import colorsys
import math
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from typing import Sequence

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.image_argument import validate_image
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.imaging.letterbox import compute_resized_wh
from edgeyolo_core.structures.detections import Detections, check_detections
from edgeyolo_core.visualization.labels import Color, render_name_patch, render_score_patch
from edgeyolo_core.visualization.mask_overlay import draw_mask

_GRID_GAP_PX = 6
_SMALL_BOX_PX = 48
_OUTWARD = np.array([-1, -1, 1, 1])


@lru_cache(maxsize=4096)
def get_class_color(class_id: int) -> Color:
    """Return the BGR color of `class_id`, which is light enough for black text."""
    # Golden ratio steps keep consecutive ids far apart in hue.
    red, green, blue = colorsys.hsv_to_rgb((0.3 + class_id * 0.618034) % 1, 0.65, 1)
    return round(blue * 255), round(green * 255), round(red * 255)


def annotate(image: np.ndarray, detections: Detections, with_scores: bool = True) -> np.ndarray:
    """Return a copy of the BGR `image` with a box and a label for each of `detections`.

    Args:
        image: A uint8 (height, width, 3) array, which is not modified.
        detections: The objects, in pixels of `image`.
        with_scores: Whether a label has the confidence. That of a small box never has.

    Raises:
        UserError: `image` or `detections` has another type, or `image` does not have the size `detections.image_wh`.
    """
    pixels = validate_image(image).decode_full_size()
    check_detections(detections)
    height, width = pixels.shape[:2]
    if (size_wh := detections.image_wh) and size_wh != (width, height):
        raise BadFrame(
            f"The image is {width}x{height}, but detections.image_wh is {size_wh[0]}x{size_wh[1]}. "
            "Annotate the detector's image, and resize the result."
        )
    canvas = pixels.copy()
    draw_detections(canvas, detections, with_scores)
    return canvas


def draw_detections(canvas: np.ndarray, detections: Detections, with_scores: bool = True) -> None:
    """Draw a box and a label for each of `detections` into the BGR image `canvas`.

    A label has the class name, the track id if there is one, and the confidence if `with_scores` is set and the box is
    not small. Earlier detections take precedence where labels would overlap. Any excluded regions are hatched.
    """
    if detections.excluded_regions:
        draw_mask(canvas, detections.excluded_regions)
    height, width = canvas.shape[:2]
    scale = max(1.0, max(height, width) / 900)
    thickness = round(2 * scale)
    # The lines are centered on the edges, except at the image border.
    outer_xyxy = np.rint(detections.xyxy).astype(int) + _OUTWARD * (thickness // 2)
    boxes = np.minimum(np.maximum(outer_xyxy, 0), (width, height, width, height)).tolist()
    class_ids = detections.class_id.tolist()
    colors = [get_class_color(class_id) for class_id in class_ids]
    _draw_boxes(canvas, boxes, colors, thickness)
    # At full resolution, zeroing the mask of a 4K frame would take longer than drawing a few boxes.
    # Labels may overlap by less than the stride, which is at most their margin.
    mask_stride = int(2 * scale)
    occupied = np.zeros((height // mask_stride, width // mask_stride), bool)
    track_ids = repeat(None) if detections.track_id is None else detections.track_id.tolist()
    # Full-size labels would hide small objects, as in aerial images.
    small_side_px, small_scale = _SMALL_BOX_PX * scale + thickness, max(0.8, 0.6 * scale)
    for box, class_id, color, score, track_id in zip(boxes, class_ids, colors, detections.score.tolist(), track_ids):
        is_small = box[2] - box[0] < small_side_px and box[3] - box[1] < small_side_px
        label_scale = small_scale if is_small else scale
        name = render_name_patch(detections.classes[class_id], class_id, track_id, color, label_scale)
        score_patch = None
        if with_scores and not is_small:
            score_patch = render_score_patch(round(100 * score), name.baseline, len(name.pixels), color, scale)
        _draw_label(canvas, occupied, mask_stride, name.pixels, score_patch, box)


def downscale_frame(image: LazyImage, detections: Detections, max_side: int) -> tuple[np.ndarray, Detections]:
    """Return the pixels of `image` and its `detections`, scaled to a long side of at most `max_side` pixels.

    Labels drawn afterward stay legible.
    """
    if max(image.size_wh) <= max_side:
        return image.decode_full_size(), detections
    size_wh = compute_resized_wh(image.size_wh, (max_side, max_side))
    pixels = cv2.resize(image.decode_at_least(size_wh), size_wh, interpolation=cv2.INTER_AREA)
    return pixels, replace(detections, xyxy=detections.xyxy * max_side / max(image.size_wh), image_wh=size_wh)


def create_image_grid(images: Sequence[np.ndarray], columns: int = 4) -> np.ndarray:
    """Arrange the BGR `images` in rows of `columns` equal cells on a dark background."""
    cell_height, cell_width = np.max([image.shape[:2] for image in images], 0) + _GRID_GAP_PX
    row_count = math.ceil(len(images) / columns)
    grid = np.full((row_count * cell_height, min(columns, len(images)) * cell_width, 3), 32, np.uint8)
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        top = row * cell_height + _GRID_GAP_PX // 2
        left = column * cell_width + _GRID_GAP_PX // 2
        grid[top : top + image.shape[0], left : left + image.shape[1]] = image
    return grid


@lru_cache(maxsize=256)
def _create_color_row(color: Color, width: int) -> np.ndarray:
    return np.full((width, 3), color, np.uint8)


def _draw_boxes(canvas: np.ndarray, boxes: list[list[int]], colors: list[Color], thickness: int) -> None:
    """Draw a line of `thickness` pixels inside each edge of `boxes`, which are clipped to `canvas`."""
    width = canvas.shape[1]
    # In reverse order, so that the most confident box is on top. Slices are up to 3 times as fast as `cv2.rectangle`.
    for (left, top, right, bottom), color in zip(boxes[::-1], colors[::-1]):
        if left < right and top < bottom:
            box = canvas[top:bottom, left:right]
            row = _create_color_row(color, width)[: right - left]
            box[:thickness] = box[-thickness:] = row
            box[:, :thickness] = box[:, -thickness:] = row[:thickness]


def _draw_label(
    canvas: np.ndarray,
    occupied: np.ndarray,
    mask_stride: int,
    name: np.ndarray,
    score: np.ndarray | None,
    box: list[int],
) -> None:
    """Draw the patch `name` followed by `score` above `box`, or else below it, shifted to stay inside `canvas`.

    The label is skipped if both positions intersect the mask `occupied`, and is otherwise added to that mask, which
    has one element per `mask_stride` pixels along each axis.
    """
    canvas_height, canvas_width, _ = canvas.shape
    height, name_width, _ = name.shape
    width = name_width if score is None else name_width + score.shape[1]
    left = max(0, min(box[0], canvas_width - width))
    columns = slice(left // mask_stride, (left + width) // mask_stride)
    for top in (max(0, box[1] - height), max(0, min(box[3], canvas_height - height))):
        region = occupied[top // mask_stride : (top + height) // mask_stride, columns]
        if 1 not in region.tobytes():
            region.fill(True)
            label = canvas[top : top + height, left : left + width]
            if height > canvas_height or width > canvas_width:
                label[:] = (name if score is None else np.hstack([name, score]))[:canvas_height, :canvas_width]
            else:
                label[:, :name_width] = name
                if score is not None:
                    label[:, name_width:] = score
            return
