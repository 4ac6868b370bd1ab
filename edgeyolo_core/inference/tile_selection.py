"""Selection of the tiles to run in each frame of a video."""

from __future__ import annotations

import math
from collections import deque
from typing import Sequence

import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.class_thresholds import get_class_thresholds
from edgeyolo_core.inference.tile_changes import TileChangeDetector
from edgeyolo_core.inference.tiling import TileLayout
from edgeyolo_core.structures.boxes import compute_box_centers
from edgeyolo_core.structures.frame_mask import FrameMask

# A tile is due for a refresh after this many frames. If many are due, they are spread over as many frames again.
REFRESH_INTERVAL = 16
# A candidate keeps its tile running for this many frames, since a low-confidence object is not detected in each.
_MEMORY_FRAME_COUNT = 4
# Candidates count from this fraction of their class's threshold, since they may pass it in the next frame.
_SCORE_FACTOR = 0.6


def find_unmasked_tiles(layout: TileLayout, mask: FrameMask | None) -> np.ndarray:
    """Return which tiles of `layout` have a region that `mask` does not exclude."""
    return mask.compute_excluded_fractions(layout.xyxy) < 1 if mask else np.ones(layout.tile_count, bool)


class TileSelector:
    """Selects the tiles of one camera that may contain an object.

    A tile runs if it had a candidate in a recent frame, if a candidate of the full frame or a recent one of another
    tile lies in its core, if its content has changed since it last ran, or if its periodic refresh is due. The
    selection depends only on the sequence of frames, not on time.

    For each frame, call `begin_frame`, `select_tiles` and `record_tiles`.
    """

    def __init__(self) -> None:
        self._configuration: tuple[TileLayout, PostprocessSettings] | None = None
        self._frames_since_run: np.ndarray

    def begin_frame(
        self,
        image: np.ndarray,
        layout: TileLayout,
        settings: PostprocessSettings,
        classes: tuple[str, ...],
        mask: FrameMask | None = None,
    ) -> None:
        """Start the frame `image` of a model with `classes`. If `layout` or `settings` differ, all tiles will run.

        A tile that `mask` excludes entirely never runs, and a masked candidate selects no tile.
        """
        self._mask = mask
        if self._configuration != (layout, settings):
            self._reset_state(layout, settings, classes)
        motion = self._change_detector.add_frame(image)
        for centers in self._recent_centers:
            centers[:] = centers @ motion[:, :2].T + motion[:, 2]

    def select_tiles(self, candidates: np.ndarray, letterbox: Letterbox) -> np.ndarray:
        """Return the indices of the tiles to run, given the full frame's (rows, 6) `candidates` and `letterbox`."""
        self._frames_since_candidate += 1
        is_selected = self._frames_since_candidate <= _MEMORY_FRAME_COUNT
        centers = np.concatenate([self._compute_centers(candidates, letterbox), *self._recent_centers])
        is_selected[self._layout.find_nearest_tiles(centers)] = True
        is_unmasked = find_unmasked_tiles(self._layout, self._mask)
        is_selected &= is_unmasked
        for tile_index in np.flatnonzero(is_unmasked & ~is_selected).tolist():
            is_selected[tile_index] = self._change_detector.has_changed(tile_index)
        ages = np.where(is_selected | ~is_unmasked, 0, self._frames_since_run + 1)
        oldest = np.argsort(-ages, kind="stable")[: math.ceil(len(ages) / REFRESH_INTERVAL)]
        is_selected[oldest[ages[oldest] >= REFRESH_INTERVAL]] = True
        self._frames_since_run = np.where(is_selected, 0, ages)
        tile_indices = np.flatnonzero(is_selected)
        self._change_detector.update_references(tile_indices)
        return tile_indices

    def record_tiles(self, tile_indices: np.ndarray, candidates: np.ndarray, letterboxes: Sequence[Letterbox]) -> None:
        """Remember the network output `candidates` of the tiles at `tile_indices`, which have `letterboxes`."""
        centers = list(map(self._compute_centers, candidates, letterboxes))
        self._frames_since_candidate[tile_indices[[len(tile_centers) > 0 for tile_centers in centers]]] = 0
        self._recent_centers.append(np.concatenate([np.empty((0, 2)), *centers]))

    def _reset_state(self, layout: TileLayout, settings: PostprocessSettings, classes: tuple[str, ...]) -> None:
        self._configuration = (layout, settings)
        self._layout = layout
        self._min_scores = _SCORE_FACTOR * get_class_thresholds(settings, classes).candidate_scores
        self._change_detector = TileChangeDetector(layout)
        # The centers of the tiles' candidates in each recent frame, in the coordinates of the current one.
        self._recent_centers: deque[np.ndarray] = deque(maxlen=_MEMORY_FRAME_COUNT)
        self._frames_since_candidate = np.full(layout.tile_count, np.inf)
        self._frames_since_run = np.zeros(layout.tile_count, int)

    def _compute_centers(self, candidates: np.ndarray, letterbox: Letterbox) -> np.ndarray:
        rows = candidates[candidates[:, 4] >= self._min_scores.min()]
        # Post-processing reports a class index that is out of range.
        rows = rows[rows[:, 4] >= self._min_scores.take(rows[:, 5].astype(np.intp), mode="clip")]
        xyxy = letterbox.unscale_boxes(rows[:, :4])
        return compute_box_centers(xyxy[~self._mask.find_masked_boxes(np.nan_to_num(xyxy))] if self._mask else xyxy)
