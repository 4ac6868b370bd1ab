"""Validation of a model's output for one frame, and its conversion to detections."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Sequence

import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.imaging.letterbox import Letterbox
from edgeyolo_core.inference.nms import InvalidCandidateError, select_detections
from edgeyolo_core.inference.tile_merging import merge_tile_detections
from edgeyolo_core.inference.tile_runner import TileOutputs
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.frame_mask import FrameMask

log = logging.getLogger(__name__)


class Postprocessor:
    """Converts the output of `model` to detections, and warns once if the default `max_detections` is too low."""

    def __init__(self, model: ModelFile) -> None:
        self._model = model
        self._has_warned_of_truncation = False

    def compute_detections(
        self,
        settings: PostprocessSettings,
        candidates: np.ndarray,
        letterboxes: Sequence[Letterbox],
        tile_outputs: TileOutputs | None,
        mask: FrameMask | None,
    ) -> Detections:
        """Implement `Detector.postprocess`, with `settings` from `Detector.get_resolved_settings`."""
        info = self._model.info
        self.check_output_shape(candidates, letterboxes)
        # Skipped tiles count too, so that skipping does not lower the limit.
        image_count = 1 + tile_outputs.tile_count if tile_outputs else 1
        try:
            if tile_outputs:
                self.check_output_shape(tile_outputs.candidates, tile_outputs.letterboxes)
                detections = merge_tile_detections(
                    [*candidates, *tile_outputs.candidates],
                    [*letterboxes, *tile_outputs.letterboxes],
                    replace(settings, max_detections=settings.resolve_max_detections(image_count)),
                    info.classes,
                    info.candidates,
                    mask,
                )
            else:
                detections = select_detections(
                    candidates[0], letterboxes[0], settings, info.classes, info.candidates, mask
                )
        except InvalidCandidateError as error:
            raise UserError(f"{self._model.path} outputs {error}. Export it again.") from error
        # An explicit `max_detections` needs no warning.
        if detections.truncated and not (settings.max_detections or self._has_warned_of_truncation):
            self._has_warned_of_truncation = True
            log.warning(
                "A frame has more than %d detections, so those with the lowest scores are discarded. "
                "Raise max_detections.",
                settings.resolve_max_detections(image_count),
            )
        return detections

    def check_output_shape(self, candidates: np.ndarray, letterboxes: Sequence[Letterbox]) -> None:
        """Raise `UserError` unless `candidates` has the shape (images, rows, 6), with an image for each letterbox."""
        if candidates.shape[:1] + candidates.shape[2:] != (len(letterboxes), 6):
            expected_shape = (len(letterboxes), self._model.info.candidates, 6)
            raise UserError(
                f"{self._model.path} outputs {candidates.shape} instead of {expected_shape}. Export it again."
            )
