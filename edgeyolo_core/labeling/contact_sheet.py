"""Draws confident, doubtful and possibly missed examples of each class, to show whether a labeler works."""

from __future__ import annotations

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Sequence

import cv2
import numpy as np

from edgeyolo_core.imaging.image_files import sample_indices_evenly
from edgeyolo_core.imaging.image_reader import read_file_header
from edgeyolo_core.labeling.labeler import LabelingResult
from edgeyolo_core.visualization.text_rendering import render_text

_MAX_CLASSES = 12
_CELL_PX = 170
_COLUMNS = 3
_GAP_PX = 4
_LINE_PX = 26
_BLOCK_PX = _COLUMNS * (_CELL_PX + _GAP_PX) + 4 * _GAP_PX
_BACKGROUND = 32
_TEXT_COLOR = (235, 235, 235)
# By the name of the `FrameLabels` field.
_COLORS = {"boxes": (80, 230, 80), "ignored": (0, 190, 255), "rejected": (90, 90, 255)}
_BLOCK_TITLES = (
    "Confident: scores above the median",
    "Doubtful: the lowest scores (orange: ignored)",
    "Missed? Frames without a box (red: rejected)",
)
# A crop's side as a multiple of its box's long side, and its minimum in image pixels.
_CONTEXT_FACTOR = 1.7
_MIN_CROP_PX = 64
_READ_FLAGS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}


class _Example(NamedTuple):
    frame_index: int
    score: float = 0.0
    xyxy: Sequence[float] | None = None
    field_name: str = "rejected"
    shows_whole_frame: bool = False


def render_contact_sheet(result: LabelingResult, classes: Sequence[str], image_paths: Sequence[Path]) -> np.ndarray:
    """Return a BGR image with examples of the most frequent `classes` in `result`, whose JPEGs are `image_paths`."""
    examples = _collect_examples(result)
    shown_classes = sorted(classes, key=lambda name: -len(examples[name, "boxes"]))[:_MAX_CLASSES]
    row_count = {1: 3, 2: 2}.get(len(shown_classes), 1)
    band_px = _LINE_PX + row_count * (_CELL_PX + _GAP_PX) + 2 * _GAP_PX
    sheet = np.full((2 * _LINE_PX + len(shown_classes) * band_px, 3 * _BLOCK_PX, 3), _BACKGROUND, np.uint8)
    title = f"{len(image_paths)} frames. {result.description}"
    if len(shown_classes) < len(classes):
        title += f". The {len(shown_classes)} most frequent of {len(classes)} classes"
    _draw_text(sheet, title, 0, 0)
    for block_index, block_title in enumerate(_BLOCK_TITLES):
        _draw_text(sheet, block_title, block_index * _BLOCK_PX, _LINE_PX)
    cells_by_frame = defaultdict(list)
    for class_index, name in enumerate(shown_classes):
        top = 2 * _LINE_PX + class_index * band_px
        boxes, ignored, rejected = (examples[name, field_name] for field_name in _COLORS)
        heading = f"{name}: {len(boxes)} boxes in {len({box.frame_index for box in boxes})} frames"
        heading += f", {len(ignored)} ignored" if ignored else ""
        sheet[top] = 4 * _BACKGROUND
        _draw_text(sheet, f"{heading}    {result.class_captions.get(name, '')}", 0, top)
        blocks = _select_blocks(boxes, ignored, rejected, len(image_paths), row_count * _COLUMNS)
        for block_index, block in enumerate(blocks):
            for cell_index, example in enumerate(block):
                row, column = divmod(cell_index, _COLUMNS)
                cell_top = top + _LINE_PX + row * (_CELL_PX + _GAP_PX)
                cell_left = block_index * _BLOCK_PX + _GAP_PX + column * (_CELL_PX + _GAP_PX)
                cell = sheet[cell_top : cell_top + _CELL_PX, cell_left : cell_left + _CELL_PX]
                cells_by_frame[example.frame_index].append((cell, example))
    with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
        list(pool.map(_fill_cells, [image_paths[index] for index in cells_by_frame], cells_by_frame.values()))
    return sheet


def _collect_examples(result: LabelingResult) -> dict[tuple[str, str], list[_Example]]:
    """Return the boxes by class name and `FrameLabels` field name, in descending order of score."""
    examples = defaultdict(list)
    for frame_index, labels in enumerate(result.frames):
        for field_name in _COLORS:
            if detections := getattr(labels, field_name):
                for xyxy, name, score, _ in detections.iter_rows():
                    examples[name, field_name].append(_Example(frame_index, score, xyxy, field_name))
    for group in examples.values():
        group.sort(key=lambda example: -example.score)
    return examples


def _select_blocks(
    boxes: list[_Example], ignored: list[_Example], rejected: list[_Example], frame_count: int, cell_count: int
) -> tuple[list[_Example], ...]:
    """Return up to `cell_count` confident, doubtful and possibly missed examples of one class."""
    upper_count = (len(boxes) + 1) // 2
    lowest_count = min(len(boxes) - upper_count, max(cell_count - len(ignored), (cell_count + 1) // 2))
    doubtful = boxes[len(boxes) - lowest_count :] + _sample_evenly(ignored, cell_count - lowest_count)
    empty_indices = set(range(frame_count)).difference(example.frame_index for example in boxes + ignored)
    missed, other_rejected = [], []
    for example in rejected:
        if example.frame_index in empty_indices:
            empty_indices.remove(example.frame_index)
            missed.append(example._replace(shows_whole_frame=True))
        else:
            other_rejected.append(example)
    missed += [_Example(index, shows_whole_frame=True) for index in _sample_evenly(sorted(empty_indices), cell_count)]
    return _sample_evenly(boxes[:upper_count], cell_count), doubtful, (missed + other_rejected)[:cell_count]


def _sample_evenly(items: list, max_count: int) -> list:
    return [items[index] for index in sample_indices_evenly(len(items), max_count)]


def _compute_window(example: _Example, size_wh: tuple[int, int]) -> tuple[np.ndarray, float]:
    """Return the top left corner and the side of the square that shows `example`, in an image of `size_wh`."""
    size = np.array(size_wh)
    center, side = size / 2, float(size.max())
    if example.xyxy and not example.shows_whole_frame:
        corners = np.reshape(example.xyxy, (2, 2))
        side = min(side, max(_MIN_CROP_PX, _CONTEXT_FACTOR * float(np.ptp(corners, axis=0).max())))
        center = np.where(side < size, np.clip(corners.mean(0), side / 2, size - side / 2), center)
    return center - side / 2, side


def _fill_cells(image_path: Path, cells: list[tuple[np.ndarray, _Example]]) -> None:
    """Draw each example of `cells` into its view of the sheet. The JPEG is decoded once, at the resolution needed."""
    size_wh = read_file_header(image_path).oriented_wh
    windows = [_compute_window(example, size_wh) for _, example in cells]
    min_side = min(side for _, side in windows)
    reduction = next((factor for factor in _READ_FLAGS if min_side >= factor * _CELL_PX), 1)
    image = cv2.imdecode(np.fromfile(image_path, np.uint8), _READ_FLAGS.get(reduction, cv2.IMREAD_COLOR))
    assert image is not None
    # OpenCV 4.2 ignores the reduction when it decodes from memory.
    reduction = round(max(size_wh) / max(image.shape[:2]))
    for (cell, example), (origin, side) in zip(cells, windows):
        scale = _CELL_PX / side
        transform = np.column_stack([np.eye(2) * scale * reduction, -origin * scale])
        pixels = cv2.warpAffine(image, transform, (_CELL_PX, _CELL_PX))
        if example.xyxy:
            color = _COLORS[example.field_name]
            left, top, right, bottom = np.rint((example.xyxy - np.tile(origin, 2)) * scale).astype(int).tolist()
            cv2.rectangle(pixels, (left, top), (right - 1, bottom - 1), color, 2)
            pixels[-18:, :46] = _BACKGROUND
            score_text = f"{example.score:.{2 if example.score >= 0.1 else 3}f}"
            cv2.putText(pixels, score_text, (2, _CELL_PX - 4), cv2.FONT_HERSHEY_SIMPLEX, 0.45, color, 1, cv2.LINE_AA)
        cell[:] = pixels


def _draw_text(sheet: np.ndarray, text: str, left: int, top: int) -> None:
    """Draw one line of `text` in any script, clipped to the width of `sheet`."""
    left += _GAP_PX
    baseline = top + _LINE_PX - 7
    if not text.isascii() and (glyphs := render_text(text, 17)):
        region = sheet[max(0, baseline - glyphs.ascent) :, left:][: glyphs.alpha.shape[0], : glyphs.alpha.shape[1]]
        np.maximum(region, glyphs.alpha[: region.shape[0], : region.shape[1], None], out=region)
    else:
        ascii_text = text.encode("ascii", "backslashreplace").decode()
        cv2.putText(sheet, ascii_text, (left, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.55, _TEXT_COLOR, 1, cv2.LINE_AA)
