"""Selects the images with the most errors, and prepares their pixels and boxes for the report."""

from __future__ import annotations

import base64
import os
from collections import Counter
from dataclasses import dataclass

import cv2
import numpy as np

from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.evaluation.deployment import Deployment
from edgeyolo_core.evaluation.matching import SplitBoxes
from edgeyolo_core.imaging.letterbox import compute_resized_wh
from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes

_IMAGE_COUNT = 8
_MAX_VIEW_WH = (800, 800)
_JPEG_QUALITY = 75
# A magnified view is this many times as large as the median erroneous box. It is added if it magnifies at least 2x.
_ZOOM_SIDE_IN_BOXES = 16
_MAX_ZOOM_FRACTION = 0.5
_MIN_ZOOM_SIDE_PX = 128
# More labels in one panel would cover the objects.
_MAX_LABELS = 8
# The font size as a fraction of the long side of a view, and the width of a character as a fraction of the font size.
_FONT_FRACTION = 1 / 32
_CHARACTER_WIDTH = 0.62


@dataclass(frozen=True)
class DrawnBox:
    """A rectangle in source pixels. `style` is its CSS class: correct, missed, false or ignored."""

    xyxy: list[float]
    style: str
    class_name: str
    score: float | None

    @property
    def text(self) -> str:
        """The class name and any score."""
        return self.class_name if self.score is None else f"{self.class_name} {self.score:.2f}"


@dataclass(frozen=True)
class Panel:
    """The boxes over one copy of a view, and for some of them the xyxy of a text label, in `font_size`."""

    boxes: list[DrawnBox]
    labels: list[tuple[DrawnBox, list[float]]]
    font_size: float


@dataclass(frozen=True)
class View:
    """The region `xywh` of an image as a data URL, with its ground truth and its detections."""

    xywh: list[int]
    data_url: str
    ground_truth: Panel
    detections: Panel


@dataclass(frozen=True)
class WorstImage:
    """An image's (class name, count) pairs of errors, its full view, and a magnified view if the errors are small."""

    file_name: str
    missed: list[tuple[str, int]]
    false_positives: list[tuple[str, int]]
    views: list[View]


def select_worst_images(deployment: Deployment) -> list[WorstImage]:
    """Return the images with the most false positives and false negatives. An image without any is omitted."""
    matches = deployment.matches
    error_image_indices = np.concatenate(
        [matches.objects.image_index[matches.is_missed], matches.detections.image_index[matches.is_false_positive]]
    )
    worst = Counter(np.sort(error_image_indices).tolist()).most_common(_IMAGE_COUNT)
    return [_prepare_image(deployment, image_index) for image_index, _ in worst]


def _prepare_image(deployment: Deployment, image_index: int) -> WorstImage:
    matches = deployment.matches
    # The appended element is the one that ANY_CLASS (-1) indexes.
    class_names = (*deployment.dataset.classes, "any class")

    def list_boxes(boxes: SplitBoxes, mask: np.ndarray, style: str) -> list[DrawnBox]:
        return [
            DrawnBox(
                boxes.xyxy[row].tolist(),
                style,
                class_names[boxes.class_id[row]],
                float(matches.score[row]) if boxes is matches.detections else None,
            )
            for row in np.flatnonzero((boxes.image_index == image_index) & mask)
        ]

    is_missed, is_false = matches.is_missed, matches.is_false_positive
    missed = list_boxes(matches.objects, is_missed, "missed")
    false_positives = list_boxes(matches.detections, is_false, "false")
    image = read_split_image(deployment.split, image_index)
    size_wh = np.array(image.shape[1::-1])
    # The region of an unlabeled class would darken the whole image.
    regions = list_boxes(matches.regions, (matches.regions.xyxy != [0, 0, *size_wh]).any(1), "ignored")
    ground_truth = [*regions, *list_boxes(matches.objects, ~is_missed, "correct"), *missed]
    detections = [*regions, *list_boxes(matches.detections, ~is_false, "correct"), *false_positives]

    def create_view(xywh: list[int], max_labels: int) -> View:
        panels = (_create_panel(boxes, xywh, max_labels) for boxes in (ground_truth, detections))
        return View(xywh, _encode_region(image, xywh), *panels)

    zoom_xywh = _select_zoom_region(np.array([box.xyxy for box in missed + false_positives]), size_wh)
    views = [create_view([0, 0, *size_wh.tolist()], 0 if zoom_xywh else _MAX_LABELS)]
    if zoom_xywh:
        views.append(create_view(zoom_xywh, _MAX_LABELS))
    return WorstImage(
        file_name=os.fsencode(deployment.split.get_image_path(image_index).name).decode(errors="backslashreplace"),
        missed=Counter(box.class_name for box in missed).most_common(),
        false_positives=Counter(box.class_name for box in false_positives).most_common(),
        views=views,
    )


def _select_zoom_region(error_xyxy: np.ndarray, size_wh: np.ndarray) -> list[int] | None:
    """Return the xywh of the window with the most of `error_xyxy`, or None if the full view shows them well enough."""
    side_px = max(_MIN_ZOOM_SIDE_PX, _ZOOM_SIDE_IN_BOXES * np.median(compute_box_sizes(error_xyxy).max(1)))
    if side_px > _MAX_ZOOM_FRACTION * size_wh.max():
        return None
    window_wh = np.ceil(size_wh * side_px / size_wh.max())
    centers = compute_box_centers(error_xyxy)
    origins = (centers - window_wh / 2).clip(0, size_wh - window_wh)
    best_origin = max(origins, key=lambda origin: ((centers >= origin) & (centers <= origin + window_wh)).all(1).sum())
    return np.concatenate([best_origin, window_wh]).astype(int).tolist()


def _create_panel(boxes: list[DrawnBox], xywh: list[int], max_labels: int) -> Panel:
    """Return those of `boxes` that intersect `xywh`, with up to `max_labels` disjoint labels for the last ones."""
    left, top, width, height = xywh
    visible = [box for box in boxes if _has_intersection(box.xyxy, [left, top, left + width, top + height])]
    font_size = max(width, height) * _FONT_FRACTION
    labels: list[tuple[DrawnBox, list[float]]] = []
    for box in reversed(visible):
        text_width = len(box.text) * _CHARACTER_WIDTH * font_size
        text_left = max(left, min(box.xyxy[0], left + width - text_width))
        text_top = max(top, box.xyxy[1] - 1.3 * font_size)
        text_xyxy = [text_left, text_top, text_left + text_width, text_top + font_size]
        is_labeled = box.style in ("missed", "false") or (box.style == "correct" and len(visible) <= max_labels)
        if (
            is_labeled
            and len(labels) < max_labels
            and not any(_has_intersection(text_xyxy, xyxy) for _, xyxy in labels)
        ):
            labels.append((box, text_xyxy))
    return Panel(visible, labels, font_size)


def _has_intersection(xyxy_a: list[float], xyxy_b: list[float]) -> bool:
    return xyxy_a[0] < xyxy_b[2] and xyxy_b[0] < xyxy_a[2] and xyxy_a[1] < xyxy_b[3] and xyxy_b[1] < xyxy_a[3]


def _encode_region(image: np.ndarray, xywh: list[int]) -> str:
    left, top, width, height = xywh
    size_wh = min((width, height), compute_resized_wh((width, height), _MAX_VIEW_WH))
    pixels = cv2.resize(image[top : top + height, left : left + width], size_wh, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"
