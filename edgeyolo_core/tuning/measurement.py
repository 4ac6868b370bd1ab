"""The timing and evaluation of candidates on this machine, with cached results."""

from __future__ import annotations

import logging
import os
import platform
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from edgeyolo_core.common.atomic_write import WriteError
from edgeyolo_core.common.detector_settings import DETECTIONS_PER_IMAGE
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.dataset import Dataset, Split
from edgeyolo_core.datasets.origin import get_holdout_version
from edgeyolo_core.evaluation.coco_metrics import compute_coco_metrics, match_dataset_classes
from edgeyolo_core.evaluation.int8_layer_selection import quantize_within_ap_loss
from edgeyolo_core.evaluation.split_selection import select_unseen_split_name, subsample_split
from edgeyolo_core.export.convert import write_model
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.tuning.camera_frames import create_timing_frames, detect_in_camera_frames, time_pipeline
from edgeyolo_core.tuning.measurement_cache import MeasurementCache
from edgeyolo_core.tuning.search import Timing
from edgeyolo_core.tuning.search_space import Candidate
from edgeyolo_core.tuning.settings import TuningSettings

log = logging.getLogger(__name__)

# Higher than `eval`'s threshold, at which merging the tiles' boxes would take most of the time.
_AP_SCORE_THRESHOLD = 0.01
_CONFIRMATION_DURATION_FACTOR = 3


class CachingMeasurer:
    """Implements `Measurer` with real detectors, and stores each result as soon as it is measured.

    Args:
        model: The model to tune. An FP32 model is quantized when an INT8 candidate first needs it.
        dataset: The labeled images.
        camera_wh: The camera's frame size.
        detector_settings: The `Detector` keywords of all candidates.
        settings: The limits of the measurements.
        hardware: Identifies the processor, or the board and its power mode, which results depend on.

    Attributes:
        split: The images on which AP is evaluated.
        classes: The names of the model's classes that the AP includes.

    Raises:
        UserError: `split` has no object of these classes, or the cache is not writable.
    """

    def __init__(
        self,
        model: ModelFile,
        dataset: Dataset,
        camera_wh: tuple[int, int],
        detector_settings: Mapping[str, Any],
        settings: TuningSettings,
        hardware: str,
    ) -> None:
        self._model = model
        self._dataset = dataset
        self._camera_wh = camera_wh
        self._detector_settings = detector_settings
        self._settings = settings
        self._machine = [platform.node(), len(os.sched_getaffinity(0)), hardware]
        self.split = _select_split(dataset, model.info.origin, settings.max_images)
        names = detector_settings.get("classes") or model.info.classes
        labeled_ids = set(self.split.class_id[~self.split.ignored].tolist())
        class_ids = match_dataset_classes(names, dataset)
        self.classes = [name for name, class_id in zip(names, class_ids) if class_id in labeled_ids]
        if not self.classes:
            raise UserError(
                f"The {len(self.split)} evaluation images of {dataset.name} have no object of the evaluated classes. "
                "Pass --data with labels of them."
            )
        self._frames = create_timing_frames(self.split, camera_wh)
        self._cache = MeasurementCache(model, dataset)

    def measure_timing(self, candidate: Candidate, is_confirmation: bool = False) -> Timing:
        """Time `candidate`, anew and for longer if `is_confirmation`. Raise `UserError` if it cannot run."""
        with self._open_detector(candidate) as detector:
            key = self._create_key(detector)
            if not is_confirmation and (cached := self._cache.load_value("timing", key)):
                return Timing(*cached)
            duration_s = self._settings.seconds * (_CONFIRMATION_DURATION_FACTOR if is_confirmation else 1)
            timing = time_pipeline(detector, self._frames, duration_s)
        self._cache.store_value("timing", key, timing)
        return timing

    def evaluate_ap(self, candidate: Candidate) -> float:
        """Return the COCO AP of `candidate` in percent, with the node's NMS and a low confidence threshold."""
        # The default limit depends on the number of tiles, and all candidates need the same one.
        max_detections = max(DETECTIONS_PER_IMAGE, 2 * int(np.diff(self.split.box_offsets).max()))
        with self._open_detector(candidate) as detector:
            detector.postprocess_settings = replace(
                detector.postprocess_settings,
                classes=tuple(self.classes),
                score_threshold=_AP_SCORE_THRESHOLD,
                max_detections=max_detections,
            )
            key = self._create_key(detector)
            if (cached := self._cache.load_value("ap", key)) is not None:
                return cached
            detections = detect_in_camera_frames(detector, self.split, self._camera_wh)
        ap = compute_coco_metrics(self._dataset, self.split, detections, self.classes).overall["AP"] or 0.0
        self._cache.store_value("ap", key, ap)
        return ap

    def prepare_model_file(self, precision: str) -> Path:
        """Return the path of the model file for `precision`: the source, or its quantized copy in the cache.

        Raises:
            UserError: Quantization failed, now or in an earlier search.
        """
        if (self._model.precision, precision) != ("fp32", "int8"):
            return self._model.path
        max_ap_loss = self._settings.max_ap_loss
        path = self._cache.get_path("int8", max_ap_loss, ".onnx")
        if message := self._cache.load_value("int8-error", max_ap_loss):
            raise UserError(message)
        if not path.is_file():
            log.info("Quantizing to INT8, which can take many minutes.")
            try:
                result = quantize_within_ap_loss(self._model.path, self._dataset, max_ap_loss)
                write_model(result.model, self._model.path, path)
            except WriteError:
                raise
            except UserError as error:
                self._cache.store_value("int8-error", max_ap_loss, str(error))
                raise
        return path

    def discard_timings(self) -> None:
        """Delete the cached timings, so that the next search measures the machine's state at that time."""
        self._cache.delete_values("timing")

    def _open_detector(self, candidate: Candidate) -> Detector:
        """Return a detector for `candidate`. This is fast, since the network is loaded only by the first inference."""
        settings = {**self._detector_settings, **candidate.settings}
        return Detector(self.prepare_model_file(candidate.precision), **settings)

    def _create_key(self, detector: Detector) -> list[Any]:
        # The backend's description has its version and the name of the GPU.
        return [
            self._machine,
            detector.backend.description,
            detector.model.sha256,
            asdict(detector.backend_settings),
            asdict(detector.postprocess_settings),
            self._camera_wh,
            len(self.split),
        ]


def _select_split(dataset: Dataset, origin: str, max_image_count: int) -> Split:
    """Return up to `max_image_count` images of `dataset` that the model with this `origin` was not trained on."""
    name = select_unseen_split_name(dataset, origin)
    if name == "val":
        dataset = dataset.ensure_validation_split(get_holdout_version(origin, dataset))
    return subsample_split(dataset.splits[name], max_image_count)
