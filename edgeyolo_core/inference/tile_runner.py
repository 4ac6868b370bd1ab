"""Inference on the tiles of a frame."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

import numpy as np

from edgeyolo_core.backends.base import Backend
from edgeyolo_core.common.detector_settings import BackendSettings
from edgeyolo_core.imaging.letterbox import Letterbox, apply_letterbox
from edgeyolo_core.inference.batching import Batcher
from edgeyolo_core.inference.input_size import InputSizeSelector, resolve_constant_wh
from edgeyolo_core.inference.tiling import TileLayout, compute_tile_layout
from edgeyolo_core.model_file.format import ModelFile


class TileOutputs(NamedTuple):
    """The network output for the tiles of one frame.

    Attributes:
        candidates: The (tiles, rows, 6) candidates of the tiles that ran.
        letterboxes: The transform of each tile that ran.
        tile_count: The number of tiles in the layout, including skipped ones.
    """

    candidates: np.ndarray
    letterboxes: list[Letterbox]
    tile_count: int


def list_input_sizes(model: ModelFile, settings: BackendSettings, camera_wh: tuple[int, int]) -> list[tuple[int, int]]:
    """Return the network input size of the full frame and of each tile, for a camera with frames of `camera_wh`."""
    input_sizes_wh = [InputSizeSelector(model, settings.input_size)(camera_wh, False)]
    settings = settings.resolve_tile(model.info.tile)
    if settings.tile and (layout := _compute_layout(model, settings, camera_wh, is_adapted=True)):
        input_sizes_wh += [layout.input_wh] * layout.tile_count
    return input_sizes_wh


def letterbox_tile(image: np.ndarray, xyxy: Sequence[int], canvas: np.ndarray, fit: str) -> Letterbox:
    """Resize the region `xyxy` of `image` into `canvas` as `fit` specifies, and return the transform to the frame."""
    left, top, right, bottom = xyxy
    return replace(apply_letterbox(image[top:bottom, left:right], canvas, fit), origin_xy=(left, top))


def _compute_layout(
    model: ModelFile, settings: BackendSettings, frame_wh: tuple[int, int], is_adapted: bool
) -> TileLayout | None:
    constant_wh = resolve_constant_wh(model, settings.input_size)
    stride = model.info.stride if is_adapted and not constant_wh else None
    nominal_wh = constant_wh or model.info.default_wh
    return compute_tile_layout(frame_wh, nominal_wh, settings.tile, settings.tile_overlap, stride)


class TileRunner:
    """Divides frames into tiles as the resolved `settings` specify, and runs `model` on them with `backend`.

    Attributes:
        constant_wh: The input size of all images if the model or `input_size` fixes it, else None.
        nominal_wh: The network input size of a tile that is not adapted to the frame.
        camera_sizes_wh: The frame sizes that justify engines of their own. A backend that requires static shapes adapts
            its inputs only to these, so a directory of mixed sizes needs no more engines and its order has no effect.
    """

    def __init__(self, model: ModelFile, backend: Backend, settings: BackendSettings) -> None:
        self._model = model
        self._backend = backend
        self._settings = settings
        self._batcher = Batcher(backend, settings.batch, model.fixed_batch)
        self.constant_wh = resolve_constant_wh(model, settings.input_size)
        self.nominal_wh = self.constant_wh or model.info.default_wh
        self.camera_sizes_wh: set[tuple[int, int]] = set()

    def is_adapted_to(self, frame_wh: tuple[int, int]) -> bool:
        """Return whether the network input sizes are adapted to a frame of `frame_wh`, rather than `nominal_wh`."""
        return not self.constant_wh and (not self._backend.requires_static_shapes or frame_wh in self.camera_sizes_wh)

    def get_layout(self, frame_wh: tuple[int, int]) -> TileLayout | None:
        """Return the tiles for `frame_wh`, or None if it needs none. Raise `BadFrame` if it needs too many."""
        return _compute_layout(self._model, self._settings, frame_wh, self.is_adapted_to(frame_wh))

    def load_networks(self, input_wh: tuple[int, int], tile_count: int = 1) -> bool:
        """Load the networks for `tile_count` tiles of `input_wh`. Return whether anything had to be loaded."""
        return self._batcher.load_for_shape((input_wh[1], input_wh[0], 3), tile_count)

    def run_tiles(self, image: np.ndarray, layout: TileLayout, tile_indices: np.ndarray) -> TileOutputs:
        """Run the network on the tiles of the full-size `image` that `tile_indices`, indices or a mask, selects."""
        boxes = layout.xyxy[tile_indices].tolist()
        if not boxes:
            return TileOutputs(np.empty((0, 0, 6), np.float32), [], layout.tile_count)
        letterboxes = []

        def write_tile(index: int, canvas: np.ndarray) -> None:
            letterboxes.append(letterbox_tile(image, boxes[index], canvas, self._model.info.fit))

        width, height = layout.input_wh
        candidates = self._batcher.run_images(len(boxes), (height, width, 3), write_tile)
        return TileOutputs(candidates, letterboxes, layout.tile_count)
