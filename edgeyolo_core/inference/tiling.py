"""The layout of the overlapping tiles that cover a frame."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import Sequence

import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.common.settings import MAX_INPUT_SIDE
from edgeyolo_core.imaging.letterbox import compute_resized_wh

MAX_TILES = 256
# An adapted input's side may be this many times the nominal one, which can save a row or a column. Larger tiles leave
# too few objects in an overlap.
_MAX_SIDE_FACTOR = 7 / 6
# An object in an overlap has the best of several scores, so less overlap lowers recall. Adapted tiles compensate with
# at least this multiple of the nominal scale, which gains more recall per pixel than overlap does.
_MIN_MAGNIFICATION = 1.03
# The nominal tiles are used if the adapted ones have more than this many times their pixels.
_MAX_PIXEL_FACTOR = 1.05


@dataclass(frozen=True)
class TileLayout:
    """A grid of tiles of one size. Tile indices are in row-major order.

    Attributes:
        input_wh: The network input size of a tile.
        tile_wh: The size of a tile in frame pixels.
        lefts: The x coordinate of each column in frame pixels.
        tops: The y coordinate of each row in frame pixels.
    """

    input_wh: tuple[int, int]
    tile_wh: tuple[int, int]
    lefts: tuple[int, ...]
    tops: tuple[int, ...]

    @property
    def tile_count(self) -> int:
        """The number of tiles."""
        return len(self.lefts) * len(self.tops)

    @property
    def input_pixel_count(self) -> int:
        """The number of network input pixels of all tiles."""
        return self.tile_count * math.prod(self.input_wh)

    @property
    def xyxy(self) -> np.ndarray:
        """The (tile_count, 4) integer boxes of the tiles in frame pixels."""
        width, height = self.tile_wh
        return np.array([[left, top, left + width, top + height] for top in self.tops for left in self.lefts])

    @property
    def core_xyxy(self) -> np.ndarray:
        """The (tile_count, 4) boxes of the tiles' cores, which partition the frame along the middle of each overlap."""
        xs, ys = self._compute_core_edges()
        return np.array(
            [[left, top, right, bottom] for top, bottom in zip(ys, ys[1:]) for left, right in zip(xs, xs[1:])]
        )

    def find_nearest_tiles(self, points_xy: np.ndarray) -> np.ndarray:
        """Return the index of the tile whose core contains, or is nearest to, each of the (n, 2) `points_xy`."""
        xs, ys = self._compute_core_edges()
        columns = np.searchsorted(xs[1:-1], points_xy[:, 0])
        rows = np.searchsorted(ys[1:-1], points_xy[:, 1])
        return rows * len(self.lefts) + columns

    def _compute_core_edges(self) -> list[list[int]]:
        return [
            [
                0,
                *((start + length + next_start) // 2 for start, next_start in zip(starts, starts[1:])),
                starts[-1] + length,
            ]
            for starts, length in zip((self.lefts, self.tops), self.tile_wh)
        ]


@lru_cache(maxsize=64)
def compute_tile_layout(
    frame_wh: tuple[int, int], input_wh: tuple[int, int], tile_size: int, overlap: float, stride: int | None = None
) -> TileLayout | None:
    """Return the tiles that cover a frame, or None if it fits in one nominal tile.

    Args:
        frame_wh: The frame size in pixels.
        input_wh: The network input size of a nominal tile, which has its aspect ratio.
        tile_size: The long side of a nominal tile, in frame pixels.
        overlap: The minimum overlap of adjacent tiles, as a fraction of the nominal tile's side.
        stride: If set, the tiles are adapted to the frame: each input side is the multiple of `stride` that needs the
            fewest pixels in total, and spare pixels magnify the tiles. Otherwise the tiles are nominal.

    Raises:
        BadFrame: The frame needs more than `MAX_TILES` tiles.
    """
    nominal_wh = compute_resized_wh(input_wh, (tile_size, tile_size))
    if frame_wh[0] <= nominal_wh[0] and frame_wh[1] <= nominal_wh[1]:
        return None
    overlap_wh = (nominal_wh[0] * overlap, nominal_wh[1] * overlap)
    layout = _create_layout(frame_wh, input_wh, nominal_wh, overlap_wh)
    if stride:
        adapted_input_wh, adapted_tile_wh = _adapt_sizes(frame_wh, input_wh, nominal_wh, overlap_wh, stride)
        adapted = _create_layout(frame_wh, adapted_input_wh, adapted_tile_wh, overlap_wh)
        if (
            adapted.tile_count <= MAX_TILES
            and adapted.input_pixel_count <= _MAX_PIXEL_FACTOR * layout.input_pixel_count
        ):
            layout = adapted
    if layout.tile_count > MAX_TILES:
        raise BadFrame(
            f"tile={tile_size} splits a frame of {frame_wh[0]}x{frame_wh[1]} into {layout.tile_count} tiles, but the "
            f"limit is {MAX_TILES}. Increase tile."
        )
    return layout


def _create_layout(
    frame_wh: Sequence[int], input_wh: Sequence[int], tile_wh: Sequence[int], overlap_wh: Sequence[float]
) -> TileLayout:
    """Return the fewest evenly spaced tiles of `tile_wh` that cover `frame_wh` with at least `overlap_wh`."""
    width, height = map(min, tile_wh, frame_wh)
    counts = map(_count_tiles, frame_wh, tile_wh, overlap_wh)
    lefts, tops = (
        tuple(index * (frame_length - length) // max(count - 1, 1) for index in range(count))
        for frame_length, length, count in zip(frame_wh, (width, height), counts)
    )
    return TileLayout((input_wh[0], input_wh[1]), (width, height), lefts, tops)


def _count_tiles(frame_length: int, tile_length: int, overlap_length: float) -> int:
    if tile_length >= frame_length:
        return 1
    return 1 + math.ceil((frame_length - tile_length) / (tile_length - overlap_length))


def _adapt_sizes(
    frame_wh: Sequence[int], input_wh: Sequence[int], tile_wh: Sequence[int], overlap_wh: Sequence[float], stride: int
) -> tuple[Sequence[int], Sequence[int]]:
    """Return the adapted input size and tile size, given the nominal `input_wh` and `tile_wh`."""
    sides, min_lengths = zip(*map(partial(_adapt_axis, stride), frame_wh, input_wh, tile_wh, overlap_wh))
    scale = min(map(Fraction, sides, min_lengths))
    return sides, [side // scale for side in sides]


def _adapt_axis(
    stride: int, frame_length: int, nominal_side: int, nominal_length: int, overlap_length: float
) -> tuple[int, int]:
    """Return the input side with the fewest pixels along one axis, and the shortest tile length for its tile count."""
    options = []
    for side in range(stride, min(int(nominal_side * _MAX_SIDE_FACTOR), MAX_INPUT_SIDE) + 1, stride):
        length = math.floor(side * nominal_length / nominal_side / _MIN_MAGNIFICATION)
        if length > overlap_length or length >= frame_length:
            count = _count_tiles(frame_length, length, overlap_length)
            options.append((side * count, count, side))
    _, count, side = min(options)
    return side, math.ceil((frame_length + (count - 1) * overlap_length) / count)
