"""The pipeline's last stage: NMS and tracking for a keyframe, and optical flow for a carried frame."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, Sequence

from edgeyolo_core.imaging.lazy_image import AnyImage
from edgeyolo_core.inference.box_carrier import BoxCarrier
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.job import Job
from edgeyolo_core.inference.pipeline.keyframe_selector import can_carry_boxes
from edgeyolo_core.structures.detections import Detections

# Over a shorter time between keyframes, a tracker's motion model predicts as well as optical flow does.
_MIN_FLOW_GAP_S = 0.2


class FrameTracker(Protocol):
    """The interface of `Tracker`, which is in a higher layer."""

    def __call__(
        self,
        detections: Detections,
        time_s: float,
        image: AnyImage | None,
        score_threshold: float,
        class_thresholds: Any,
        flow: Detections | None,
        frame_count: int,
    ) -> Detections:
        """Return the `detections` of the frame `image` at `time_s` that belong to a track, with their track ids."""


class _Keyframe(NamedTuple):
    time_s: float
    segment: int
    carrier: BoxCarrier


class PostprocessStage:
    """Computes the detections of each job, which must arrive in each camera's order.

    Args:
        detector: Converts the network output to detections.
        trackers: One tracker for each camera index, or none.
    """

    def __init__(self, detector: Detector, trackers: Sequence[FrameTracker]) -> None:
        self._detector = detector
        self._trackers = trackers
        self._keyframes: dict[int, _Keyframe] = {}

    def compute_detections(self, job: Job) -> Detections | None:
        """Return the detections of `job`, or None for a carried frame that has no keyframe to take boxes from."""
        if not job.is_keyframe:
            carrier = self._find_carrier(job)
            if not carrier:
                return None
            carried = carrier.advance_to(job.gray)
            # The carrier keeps a masked box, which is reported again if it leaves the region.
            return carried.select_rows(~job.mask.find_masked_boxes(carried.xyxy)) if job.mask else carried
        if self._trackers:
            detections = self._track_objects(job)
        else:
            detections = self._detector.postprocess(job.tensor, job.letterboxes, job.tile_outputs, job.mask)
        if job.gray.size:
            carrier = BoxCarrier(detections, job.gray, job.image.size_wh)
            self._keyframes[job.camera] = _Keyframe(job.time_s, job.segment, carrier)
        return detections

    def _find_carrier(self, job: Job) -> BoxCarrier | None:
        keyframe = self._keyframes.get(job.camera)
        return keyframe.carrier if keyframe and can_carry_boxes(keyframe.time_s, keyframe.segment, job) else None

    def _track_objects(self, job: Job) -> Detections:
        flow = None
        frame_count = 1
        if carrier := self._find_carrier(job):
            frame_count += carrier.frame_count
            if not 0 < job.time_s - self._keyframes[job.camera].time_s < _MIN_FLOW_GAP_S:
                carrier.advance_to(job.gray)
                flow = carrier.get_measured_detections()
        settings = self._detector.get_resolved_settings(for_tracker=True)
        detections = self._detector.postprocess_with_settings(
            settings, job.tensor, job.letterboxes, job.tile_outputs, job.mask
        )
        return self._trackers[job.camera](
            detections, job.time_s, job.image, settings.score_threshold, settings.class_thresholds, flow, frame_count
        )
