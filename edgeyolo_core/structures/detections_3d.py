"""The 3D positions, extents and uncertainties of one frame's detections."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import numpy as np

from edgeyolo_core.structures.parallel_arrays import ArrayRecord, ParallelArrays, format_vector


@dataclass(eq=False, repr=False)
class Detection3D(ArrayRecord):
    """One row of `Detections3D`."""

    position: np.ndarray
    center: np.ndarray
    size: np.ndarray
    yaw: float
    covariance: np.ndarray
    bias_covariance: np.ndarray
    has_position: bool

    def __repr__(self) -> str:
        if not self.has_position:
            return "Detection3D(has_position=False)"
        return f"Detection3D(position={format_vector(self.position, 2)}, size={format_vector(self.size, 2)})"


@dataclass(frozen=True, eq=False, repr=False)
class Detections3D(ParallelArrays[Detection3D]):
    """Parallel arrays in meters, with one row per 2D detection. A row is NaN if localization failed.

    It is iterated and indexed like `Detections`, and a row is a `Detection3D`.

    Attributes:
        position: (n, 3), the measured point: on the object's surface, or on the ground beneath it.
        center: (n, 3), the center of the 3D bounding box.
        size: (n, 3), the extent of the 3D bounding box along each of its axes.
        yaw: (n,), the rotation of the 3D bounding box about z, in radians.
        covariance: (n, 3, 3), the total covariance of `position`.
        bias_covariance: (n, 3, 3), the part of `covariance` that consecutive frames share. Only the rest averages out.
    """

    _COLUMN_NAMES = ("position", "center", "size", "yaw", "covariance", "bias_covariance")

    position: np.ndarray
    center: np.ndarray
    size: np.ndarray
    yaw: np.ndarray
    covariance: np.ndarray
    bias_covariance: np.ndarray

    def __len__(self) -> int:
        return len(self.position)

    def __iter__(self) -> Iterator[Detection3D]:
        boxes = (self.position, self.center, self.size, self.yaw.tolist())
        return map(Detection3D, *boxes, self.covariance, self.bias_covariance, self.has_position.tolist())

    def _get_row(self, index: int) -> Detection3D:
        (row,) = self.select_rows([index])
        return row

    @classmethod
    def create_unlocated(cls, count: int) -> Detections3D:
        """Create `count` rows without a position."""
        return cls(*(np.full((count, *shape), np.nan) for shape in ((3,), (3,), (3,), (), (3, 3), (3, 3))))

    @property
    def has_position(self) -> np.ndarray:
        """The (n,) mask of the rows whose position, center and size are finite."""
        return np.isfinite(np.hstack([self.position, self.center, self.size])).all(1)
