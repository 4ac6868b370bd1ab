"""Affine warping of images and their bounding boxes onto a canvas."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import NamedTuple, Sequence

import cv2
import numpy as np

from edgeyolo_core.datasets.dataset import ANY_CLASS, Split
from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.imaging.letterbox import PAD_VALUE

# An object below either limit is neither detectable nor background, so it becomes an ignored region.
MIN_VISIBLE_FRACTION = 0.25
MIN_SIDE_PIXELS = 2.0

# Columns of xyxy that give the four vertices of a box.
_VERTEX_COLUMNS = [0, 1, 2, 1, 2, 3, 0, 3]


class SampleLabels(NamedTuple):
    """Bounding boxes of one training sample, in canvas pixels, as parallel arrays."""

    xyxy: np.ndarray
    class_id: np.ndarray
    """For an ignored region, `ANY_CLASS`, or the only class that it applies to: see `Split.is_unlabeled_class`."""
    ignored: np.ndarray
    """True for a region that the loss treats as neither object nor background."""


class Tile(NamedTuple):
    """An image of a split, and the position in pixels of its top left corner."""

    image_index: int
    x: int
    y: int


EMPTY_LABELS = SampleLabels(np.empty((0, 4)), np.empty(0, np.int32), np.empty(0, bool))


def concatenate_labels(labels: Sequence[SampleLabels]) -> SampleLabels:
    """Return the rows of all `labels`, in order."""
    return SampleLabels(*(np.concatenate(arrays) for arrays in zip(EMPTY_LABELS, *labels)))


def create_translation_matrix(x: float, y: float) -> np.ndarray:
    """Return the 3x3 homogeneous matrix that translates by `x` and `y` pixels."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def create_scale_matrix(x: float, y: float) -> np.ndarray:
    """Return the 3x3 homogeneous matrix that scales the axes by the factors `x` and `y`."""
    return np.diag([x, y, 1.0])


def warp_tiles(
    canvas: np.ndarray, images: ResizedImageCache, tiles: Sequence[Tile], matrix: np.ndarray, use_polygons: bool
) -> SampleLabels:
    """Fill `canvas` with the warped `tiles` on a `PAD_VALUE` background, and return their labels in canvas pixels.

    Only the visible part of a tile is copied, and an image that falls outside the canvas is not decoded.

    Args:
        canvas: The BGR destination.
        images: The resized images of a split.
        tiles: Images that do not overlap.
        matrix: The 3x3 affine transform from the plane of the tiles to the canvas.
        use_polygons: See `transform_labels`.
    """
    height, width = canvas.shape[:2]
    canvas_vertices = np.array([[0, 0], [width, 0], [width, height], [0, height]])
    view = _transform_points(canvas_vertices, np.linalg.inv(matrix))
    # Interpolation reads one more pixel on each side.
    view_left, view_top = (math.floor(min(values)) - 1 for values in view.T.tolist())
    view_right, view_bottom = (math.ceil(max(values)) + 1 for values in view.T.tolist())
    crops = []
    image_matrices = []
    for image_index, x, y in tiles:
        tile_width, tile_height = images.sizes_wh[image_index].tolist()
        left, right = max(x, view_left), min(x + tile_width, view_right)
        top, bottom = max(y, view_top), min(y + tile_height, view_bottom)
        if left < right and top < bottom:
            crops.append((images[image_index][top - y : bottom - y, left - x : right - x], left, top))
            source_width, source_height = images.split.get_size_wh(image_index)
            placement = np.array([[tile_width / source_width, 0, x], [0, tile_height / source_height, y], [0, 0, 1]])
            image_matrices.append((image_index, matrix @ placement))
    if not crops:
        canvas.fill(PAD_VALUE)
        return EMPTY_LABELS
    pixels, left, top = _assemble_crops(crops)
    # Box coordinates originate at a pixel's corner, and OpenCV's at its center.
    pixel_matrix = create_translation_matrix(-0.5, -0.5) @ matrix @ create_translation_matrix(left + 0.5, top + 0.5)
    # OpenCV's transparent border, which a separate warp for each tile would need, is 2.5 times as slow.
    cv2.warpAffine(pixels, pixel_matrix[:2], (width, height), dst=canvas, borderValue=(PAD_VALUE,) * 3)
    return transform_labels(images.split, image_matrices, (width, height), use_polygons)


def transform_labels(
    split: Split, image_matrices: Sequence[tuple[int, np.ndarray]], canvas_wh: Sequence[int], use_polygons: bool
) -> SampleLabels:
    """Transform the bounding boxes of one or more images, and clip them to the canvas.

    A box outside the canvas is dropped, and one that is barely visible is marked as ignored.

    Args:
        split: The split that holds the annotations.
        image_matrices: Each image's index in `split`, and its 3x3 affine transform from source pixels to the canvas.
        canvas_wh: The canvas size in pixels.
        use_polygons: Derive a box from the object's polygon if it has one, which keeps a rotated box tight.
    """
    rows: list[int] = []
    point_arrays = []
    point_counts: list[int] = []
    is_polygon = []
    for image_index, matrix in image_matrices:
        image_rows = split.get_box_slice(image_index)
        rows.extend(range(image_rows.start, image_rows.stop))
        # Each object's polygon, or else the vertices of its box.
        outlines = list(split.xyxy[image_rows].take(_VERTEX_COLUMNS, 1).reshape(-1, 4, 2))
        for index, (start, stop) in enumerate(split.polygon_spans[image_rows].tolist()):
            is_polygon.append(use_polygons and start < stop)
            if is_polygon[-1]:
                outlines[index] = split.polygon_points[start:stop]
        if outlines:
            point_arrays.append(_transform_points(np.concatenate(outlines), matrix))
            point_counts.extend(map(len, outlines))
    if not rows:
        return EMPTY_LABELS
    points = np.concatenate(point_arrays)
    offsets = [0, *accumulate(point_counts)]
    unclipped_xyxy = np.concatenate([ufunc.reduceat(points, offsets[:-1]) for ufunc in (np.minimum, np.maximum)], 1)
    xyxy = np.minimum(np.maximum(unclipped_xyxy, 0), [*canvas_wh, *canvas_wh])
    is_clipped = (xyxy != unclipped_xyxy).any(1) & (xyxy[:, 2:] > xyxy[:, :2]).all(1)
    for index in np.flatnonzero(is_clipped & is_polygon).tolist():
        xyxy[index] = _compute_visible_xyxy(points[offsets[index] : offsets[index + 1]], canvas_wh)
    sizes_wh = xyxy[:, 2:] - xyxy[:, :2]
    unclipped_area = (unclipped_xyxy[:, 2:] - unclipped_xyxy[:, :2]).prod(1)
    ignored = split.ignored[rows] | is_below_min_visibility(sizes_wh, sizes_wh.prod(1), unclipped_area)
    is_visible = (sizes_wh > 0).all(1)
    class_id = np.where(ignored & ~split.is_unlabeled_class[rows], ANY_CLASS, split.class_id[rows])
    return SampleLabels(xyxy[is_visible], class_id[is_visible], ignored[is_visible])


def is_below_min_visibility(visible_wh: np.ndarray, visible_area: np.ndarray, full_area: np.ndarray) -> np.ndarray:
    """Return a mask of the boxes whose visible part is below `MIN_VISIBLE_FRACTION` or `MIN_SIDE_PIXELS`.

    `visible_wh` and `visible_area` are the size in pixels and the area of each box after cropping, and `full_area` is
    its area before.
    """
    return (visible_area < MIN_VISIBLE_FRACTION * full_area) | (visible_wh < MIN_SIDE_PIXELS).any(1)


def _assemble_crops(crops: Sequence[tuple[np.ndarray, int, int]]) -> tuple[np.ndarray, int, int]:
    """Return the smallest padded image that holds all `crops`. Each, like the result, is pixels, left and top."""
    if len(crops) == 1:
        return crops[0]
    left = min(x for _, x, _ in crops)
    top = min(y for _, _, y in crops)
    right = max(x + crop.shape[1] for crop, x, _ in crops)
    bottom = max(y + crop.shape[0] for crop, _, y in crops)
    pixels = np.full((bottom - top, right - left, 3), PAD_VALUE, np.uint8)
    for crop, x, y in crops:
        pixels[y - top :, x - left :][: crop.shape[0], : crop.shape[1]] = crop
    return pixels, left, top


def _transform_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _compute_visible_xyxy(polygon: np.ndarray, canvas_wh: Sequence[int]) -> list[float]:
    """Return the bounding box of the intersection of the convex hull of `polygon` with the canvas."""
    width, height = canvas_wh
    canvas_polygon = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
    area, intersection = cv2.intersectConvexConvex(cv2.convexHull(polygon.astype(np.float32)), canvas_polygon)
    if area <= 0 or intersection is None:
        return [0, 0, 0, 0]
    x, y = intersection.reshape(-1, 2).T.tolist()
    return [max(min(x), 0), max(min(y), 0), min(max(x), width), min(max(y), height)]
