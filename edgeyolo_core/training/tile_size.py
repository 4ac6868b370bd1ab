"""The input size, tile size and tile layouts of a run, and the suggestion to train for tiles."""

from __future__ import annotations

import math

import numpy as np

from edgeyolo_core.common.detector_settings import MODEL_TILE, BackendSettings
from edgeyolo_core.common.settings import DEFAULT_STRIDE, parse_size
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.inference.tiling import TileLayout, compute_tile_layout
from edgeyolo_core.training.recipe import Recipe

# An object is tiny if the square root of its area is below this in the input: two cells of the finest stride.
_TINY_SIDE_PX = 16
_MIN_TINY_FRACTION = 1 / 3
# Tiles gain little in an image that the input reduces by less than this factor.
_MIN_REDUCTION = 1.4


def resolve_size_and_tile(
    recipe: Recipe, model_wh: tuple[int, int], model_tile: int = 0, stride: int = DEFAULT_STRIDE
) -> tuple[tuple[int, int], int]:
    """Return the input size and the tile size of `recipe`, for an initial model with `model_wh` and `model_tile`.

    With a new tile size, `size=auto` is the tile's own size rounded to `stride`, so tiles keep their native resolution.
    """
    tile = model_tile if recipe.tile == MODEL_TILE else recipe.tile
    side = max(2, math.ceil(tile / stride)) * stride
    return parse_size(recipe.size) or (model_wh if tile in (0, model_tile) else (side, side)), tile


def compute_tile_layouts(split: Split, size_wh: tuple[int, int], tile: int, stride: int) -> list[TileLayout | None]:
    """Return the tiles that inference with `size_wh`, `tile` and `stride` runs on each image of `split`, if any.

    Raises:
        BadFrame: An image needs too many tiles.
    """
    return [
        compute_tile_layout(split.get_size_wh(index), size_wh, tile, BackendSettings.tile_overlap, stride)
        if tile
        else None
        for index in range(len(split))
    ]


def format_tile_suggestion(split: Split, size_wh: tuple[int, int]) -> str | None:
    """Return advice to set `tile` if an input of `size_wh` makes many objects of `split` tiny, or else None."""
    scales = split.compute_input_scales(size_wh)[split.box_image_indices]
    sides_px = np.sqrt(split.compute_input_box_sizes(size_wh).prod(1))
    is_tiny = ((sides_px < _TINY_SIDE_PX) & (scales * _MIN_REDUCTION <= 1))[~split.ignored]
    if not is_tiny.any() or is_tiny.mean() < _MIN_TINY_FRACTION:
        return None
    return (
        f"{is_tiny.mean():.0%} of the objects are under {_TINY_SIDE_PX} px in an input of {size_wh[0]}x{size_wh[1]}. "
        f"Set tile={max(size_wh)} to train and detect on tiles at native resolution, at a lower frame rate."
    )
