"""Detection of the tiles whose content has changed since they last ran, with compensation of the camera's motion."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from edgeyolo_core.imaging.camera_motion import CameraMotionEstimator
from edgeyolo_core.inference.tiling import TileLayout

# The side of a thumbnail pixel, in network input pixels. The smallest detectable objects span two or three.
_CELL_SIDE_PX = 4
# A thumbnail pixel has changed if a channel is a margin outside the range of its 3x3 neighborhood in the reference.
# The neighborhood absorbs errors of the motion estimate, and the margin noise, compression and exposure drift.
# Objects in a dark or hazy frame have less contrast, so the margin is a fraction of the thumbnail's standard deviation.
_MARGIN_FRACTION = 0.5
_MARGIN_RANGE = (4, 16)
# A moving camera may reveal a strip of this many thumbnail pixels before the tile counts as changed.
_MAX_REVEALED_CELLS = 6
_NEIGHBORHOOD = np.ones((3, 3), np.uint8)
_NO_BOXES = np.empty((0, 4))


class _Reference(NamedTuple):
    """The lowest and highest value of each thumbnail pixel that counts as unchanged."""

    lower: np.ndarray
    upper: np.ndarray


class TileChangeDetector:
    """Compares the core of each tile of `layout` with a thumbnail of the frame in which that tile last ran.

    Slow changes therefore accumulate until they count. A scene cut or a jump in time needs no special case.
    """

    def __init__(self, layout: TileLayout) -> None:
        self._reduction = max(1, round(_CELL_SIDE_PX * max(np.divide(layout.tile_wh, layout.input_wh))))
        self._core_xyxy = layout.core_xyxy / self._reduction
        self._motion_estimator = CameraMotionEstimator()
        self._thumbnail = np.empty((0, 0, 3), np.uint8)
        self._references: list[_Reference | None] = [None] * layout.tile_count
        # For each tile, the homogeneous transform from the current thumbnail to its reference.
        self._to_references = np.tile(np.eye(3), (layout.tile_count, 1, 1))

    def add_frame(self, image: np.ndarray) -> np.ndarray:
        """Make `image` the current frame. Return the 2x3 camera motion since the previous one, in frame pixels."""
        self._thumbnail = _create_thumbnail(image, self._reduction)
        motion = self._motion_estimator.estimate_motion(self._thumbnail, _NO_BOXES)
        if motion is None:
            # If the camera did move, the tiles differ from their references.
            return np.eye(2, 3)
        self._to_references = self._to_references @ np.vstack([cv2.invertAffineTransform(motion), (0, 0, 1)])
        return motion * (1, 1, self._reduction)

    def has_changed(self, tile_index: int) -> bool:
        """Return whether the tile at `tile_index` differs from its reference in the current frame, or has none."""
        reference = self._references[tile_index]
        if reference is None:
            return True
        left, top = np.floor(self._core_xyxy[tile_index, :2]).astype(int)
        right, bottom = np.ceil(self._core_xyxy[tile_index, 2:]).astype(int)
        tile = self._thumbnail[top:bottom, left:right]
        height, width, _ = tile.shape
        transform = self._to_references[tile_index, :2] @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
        corners = transform @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
        if max(-corners.min(), (corners.T - self._thumbnail.shape[1::-1]).max()) > _MAX_REVEALED_CELLS:
            return True
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        lower, upper = (
            cv2.warpAffine(limit, transform, (width, height), flags=flags, borderValue=(border,) * 3)
            for limit, border in zip(reference, (0, 255))
        )
        return bool((tile < lower).any() or (tile > upper).any())

    def update_references(self, tile_indices: np.ndarray) -> None:
        """Make the current frame the reference of the tiles at `tile_indices`."""
        contrast = cv2.meanStdDev(self._thumbnail)[1].max()
        margin = np.full_like(self._thumbnail, round(np.clip(_MARGIN_FRACTION * contrast, *_MARGIN_RANGE)))
        reference = _Reference(
            cv2.subtract(cv2.erode(self._thumbnail, _NEIGHBORHOOD), margin),
            cv2.add(cv2.dilate(self._thumbnail, _NEIGHBORHOOD), margin),
        )
        self._to_references[tile_indices] = np.eye(3)
        for tile_index in tile_indices:
            self._references[tile_index] = reference


def _create_thumbnail(image: np.ndarray, reduction: int) -> np.ndarray:
    """Return `image` reduced by the factor `reduction`."""
    width, height = (max(1, side // reduction) for side in image.shape[1::-1])
    # Two steps take a third of the time of one with INTER_AREA, and are equivalent to it for a `reduction` of 4.
    intermediate = cv2.resize(image[: height * reduction, : width * reduction], (2 * width, 2 * height))
    reduced = cv2.resize(intermediate, (width, height), interpolation=cv2.INTER_AREA)
    # Otherwise the contrast of fine textures would vary with their subpixel position, and count as a change.
    return cv2.GaussianBlur(reduced, (3, 3), 0, borderType=cv2.BORDER_REPLICATE)
