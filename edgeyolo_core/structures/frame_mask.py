"""The regions of a frame in which detections are discarded."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# A box with more than this fraction of its area in excluded regions is discarded. An ellipse covers 0.79 of its box.
MASKED_BOX_FRACTION = 0.7


@dataclass(frozen=True, repr=False)
class FrameMask:
    """A binary grid that is stretched over a frame. It is hashable, and small when pickled.

    Attributes:
        frame_wh: The frame size in pixels.
        grid_wh: The number of columns and rows of the grid.
        packed_grid: `np.packbits` of the grid, in which 1 is excluded.
    """

    frame_wh: tuple[int, int]
    grid_wh: tuple[int, int]
    packed_grid: bytes

    @classmethod
    def from_grid(cls, is_excluded: np.ndarray, frame_wh: tuple[int, int]) -> FrameMask:
        """Return the mask of the boolean (rows, columns) array `is_excluded` for a frame of `frame_wh`."""
        return cls(frame_wh, (is_excluded.shape[1], is_excluded.shape[0]), np.packbits(is_excluded).tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the cached table, which is 32 times as large.
        return FrameMask, (self.frame_wh, self.grid_wh, self.packed_grid)

    def __repr__(self) -> str:
        return f"FrameMask({self.unpack_grid().mean():.1%} of {self.frame_wh[0]}x{self.frame_wh[1]} excluded)"

    def unpack_grid(self) -> np.ndarray:
        """Return the uint8 (rows, columns) grid, in which 1 is excluded."""
        width, height = self.grid_wh
        return np.unpackbits(np.frombuffer(self.packed_grid, np.uint8), count=width * height).reshape(height, width)

    def compute_excluded_fractions(self, xyxy: np.ndarray) -> np.ndarray:
        """Return the excluded fraction of each of the (n, 4) finite boxes `xyxy`, which are in frame pixels."""
        table, scale, limit = self._lookup_arrays
        cells = (xyxy.T * scale + 0.5).astype(np.intp, order="C")
        # A box has at least one cell.
        left, top = starts = np.minimum(np.maximum(cells[:2], 0), limit - 1)
        right, bottom = np.minimum(np.maximum(cells[2:], starts + 1), limit)
        excluded_areas = table[bottom, right] - table[bottom, left] - table[top, right] + table[top, left]
        return excluded_areas / ((right - left) * (bottom - top))

    def find_masked_boxes(self, xyxy: np.ndarray) -> np.ndarray:
        """Return which of the (n, 4) finite boxes `xyxy` must be discarded."""
        return self.compute_excluded_fractions(xyxy) > MASKED_BOX_FRACTION

    @cached_property
    def _lookup_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The grid's summed-area table, the (4, 1) scale from xyxy to cells, and the (2, 1) grid size."""
        table = np.pad(self.unpack_grid().cumsum(1, np.int32).cumsum(0, np.int32), (1, 0))
        scale = np.divide(self.grid_wh * 2, self.frame_wh * 2, dtype=np.float32)
        return table, scale[:, None], np.array(self.grid_wh)[:, None]
