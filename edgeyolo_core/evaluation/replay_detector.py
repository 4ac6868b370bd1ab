"""A detector that stores its network outputs, so that they can be post-processed with other settings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.class_thresholds import get_class_thresholds
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.tile_runner import TileOutputs
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.frame_mask import FrameMask

MIN_REPLAY_SCORE = 0.01


class ReplayDetector(Detector):
    """A `Detector` that retains the candidates of each frame, down to `MIN_REPLAY_SCORE`.

    Filtering its detections is not equivalent, since they have another `nms_iou` and `max_detections`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # By the `id` of each result. The entry references the result, so that its `id` is not reused.
        self._outputs: dict[
            int, tuple[Detections, np.ndarray, Sequence[Letterbox], TileOutputs | None, FrameMask | None]
        ] = {}

    def postprocess(
        self,
        candidates: np.ndarray,
        letterboxes: Sequence[Letterbox],
        tile_outputs: TileOutputs | None = None,
        mask: FrameMask | None = None,
    ) -> Detections:
        """Return the result of `Detector.postprocess`, and store a copy of the arguments."""
        detections = super().postprocess(candidates, letterboxes, tile_outputs, mask)
        if tile_outputs:
            tile_outputs = tile_outputs._replace(candidates=_drop_low_scores(tile_outputs.candidates))
        self._outputs[id(detections)] = (detections, _drop_low_scores(candidates), letterboxes, tile_outputs, mask)
        return detections

    def replay_frames(self, results: Sequence[Detections], settings: PostprocessSettings) -> list[Detections]:
        """Return what the frames of `results`, which this detector returned, give with `settings`."""
        original_settings, self.postprocess_settings = self.postprocess_settings, settings
        try:
            return [Detector.postprocess(self, *self._outputs[id(result)][1:]) for result in results]
        finally:
            self.postprocess_settings = original_settings

    def raise_thresholds(
        self, results: Sequence[Detections], replayed: Sequence[Detections], settings: PostprocessSettings
    ) -> list[Detections]:
        """Return `replay_frames(results, settings)`, by filtering `replayed` if that is equivalent, which is faster.

        `replayed` must be the result of `replay_frames` with the same NMS, lower thresholds and no truncation.
        """
        # Otherwise a box is affected only by boxes of its class with higher scores, which pass its threshold too.
        if self.backend_settings.tile or settings.agnostic_nms:
            return self.replay_frames(results, settings)
        min_scores = get_class_thresholds(settings, self.classes).reporting_scores
        limit = settings.resolve_max_detections()
        filtered = []
        for item in replayed:
            (rows,) = (item.score >= min_scores[item.class_id]).nonzero()
            kept = item.select_rows(rows[:limit])
            filtered.append(replace(kept, truncated=True) if len(rows) > limit else kept)
        return filtered


def _drop_low_scores(candidates: np.ndarray) -> np.ndarray:
    """Copy the (images, rows, 6) `candidates`, without the rows that are under `MIN_REPLAY_SCORE` in every image."""
    return candidates.compress((candidates[..., 4] >= MIN_REPLAY_SCORE).any(0), 1)
