"""Pre-processing, inference and post-processing, each on its own thread."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Callable, Generic, Sequence, TypeVar

import numpy as np

from edgeyolo_core.common.detector_settings import IntervalSettings
from edgeyolo_core.common.errors import BadFrame, Cancelled, UserError
from edgeyolo_core.imaging.box_flow import create_flow_image
from edgeyolo_core.imaging.image_argument import validate_image
from edgeyolo_core.imaging.lazy_image import AnyImage, LazyImage
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.masking.mask import MaskSizeError, MaskSource, load_mask
from edgeyolo_core.inference.pipeline.inference_stage import InferenceStage
from edgeyolo_core.inference.pipeline.job import Job
from edgeyolo_core.inference.pipeline.keyframe_selector import KeyframeSelector
from edgeyolo_core.inference.pipeline.postprocess_stage import FrameTracker, PostprocessStage
from edgeyolo_core.inference.pipeline.stage_queue import StageQueue
from edgeyolo_core.inference.pipeline.statistics import PipelineStatistics, StatisticsCollector
from edgeyolo_core.structures.detections import Detections

log = logging.getLogger(__name__)

Frame = TypeVar("Frame")


@dataclass(frozen=True)
class PipelineResult(Generic[Frame]):
    """The result for one frame.

    Attributes:
        frame: The object that was submitted.
        lazy_image: Its image, which is decoded at full size only on demand.
        detections: The objects in it.
        camera: The camera index with which it was submitted.
    """

    frame: Frame
    lazy_image: LazyImage
    detections: Detections
    camera: int = 0

    @property
    def image(self) -> np.ndarray:
        """The frame as a full-size BGR array."""
        return self.lazy_image.decode_full_size()


def _return_frame(frame: Any) -> np.ndarray:
    return frame


def raise_bad_frame(_: object, error: BadFrame) -> None:
    """Raise `error`. As a pipeline's `on_bad_frame`, this stops it at the first bad frame."""
    raise error


def _log_bad_frame(_: object, error: BadFrame) -> None:
    # The following frames would fail in the same way.
    if isinstance(error, MaskSizeError):
        raise error
    log.warning("%s", error)


class Pipeline(Generic[Frame]):
    """Runs submitted frames through a detector on three threads, and delivers the results in order.

    Each camera has its own queue slot and order. Frames of several cameras that are ready together run as one batch.
    An exception other than `BadFrame` stops all stages; `submit`, `raise_if_failed` and `finish` re-raise it. As a
    context manager, the pipeline calls `finish` on exit, or `stop` after an exception.

    Args:
        detector: The detector to run. The pipeline does not close it.
        deliver: Called with each `PipelineResult`, on the post-processing thread.
        live: If true, a newer frame replaces a queued one. Otherwise `submit` blocks, and no frame is dropped.
        skip_tiles: If true, each camera's frames are a video, and a tiled detector skips the tiles that are empty and
            unchanged. Otherwise every tile runs, and no result depends on another frame.
        decode: Converts a submitted frame to a BGR image. By default the frame is the image.
        on_bad_frame: Called with the frame and the error if decoding or pre-processing raises `BadFrame`. The frame
            is skipped. By default the error is logged, except that a mask of another aspect ratio stops the pipeline.
        detect_interval: The network runs on every Nth frame of each camera, and optical flow carries the boxes through
            the others, whose detections are `carried`.
        trackers: One `Tracker` for each camera index, to assign track ids. By default there is no tracking.
        masks: One mask or None for each camera index. By default every camera has the detector's `mask`.

    Raises:
        UserError: `detect_interval` is out of range, or a mask is invalid.
    """

    def __init__(
        self,
        detector: Detector,
        deliver: Callable[[PipelineResult[Frame]], None],
        *,
        live: bool = False,
        skip_tiles: bool = False,
        decode: Callable[[Frame], AnyImage] = _return_frame,
        on_bad_frame: Callable[[Frame, BadFrame], None] = _log_bad_frame,
        detect_interval: int = IntervalSettings.detect_interval,
        trackers: Sequence[FrameTracker] = (),
        masks: Sequence[MaskSource] = (),
    ) -> None:
        detect_interval = IntervalSettings(detect_interval).detect_interval
        if not isinstance(masks, (list, tuple)):
            raise UserError("masks must be a list with one mask for each camera. For one mask, use Detector(mask=...).")
        self._masks = [load_mask(mask, f"masks[{camera}]") for camera, mask in enumerate(masks)]
        self._detector = detector
        self._deliver = deliver
        self._live = live
        self._is_video = live or skip_tiles
        self._decode = decode
        self._on_bad_frame = on_bad_frame
        self._frames: StageQueue[tuple[Frame, int, float, float]] = StageQueue(drop_oldest=live)
        self._statistics = StatisticsCollector()
        self._inference_stage = InferenceStage(
            detector,
            self._statistics,
            live=live,
            skip_tiles=skip_tiles,
            for_tracker=bool(trackers),
            detect_interval=detect_interval,
        )
        self._has_carried_frames = detect_interval > 1
        self._keyframe_selectors: dict[int, KeyframeSelector] = defaultdict(partial(KeyframeSelector, detect_interval))
        self._camera_counts = {name: len(items) for name, items in [("trackers", trackers), ("masks", masks)] if items}
        self._postprocess_stage = PostprocessStage(detector, trackers)
        self._error: BaseException | None = None
        stages = {
            "preprocess": self._preprocess_frames,
            "inference": self._inference_stage.run,
            "postprocess": self._postprocess_jobs,
        }
        self._threads = [
            threading.Thread(target=self._run_stage, args=(stage,), name=name, daemon=True)
            for name, stage in stages.items()
        ]
        for thread in self._threads:
            thread.start()

    @property
    def statistics(self) -> PipelineStatistics:
        """A snapshot of the statistics, summed over all cameras."""
        return self._statistics.get_total_statistics()

    def get_camera_statistics(self, camera: int) -> PipelineStatistics:
        """Return a snapshot of the statistics of the camera with index `camera`."""
        return self._statistics.get_camera_statistics(camera)

    def submit(self, frame: Frame, camera: int = 0, time_s: float | None = None) -> None:
        """Enqueue `frame` for the camera with index `camera`. It is not copied, so do not modify it afterwards.

        `time_s` is its capture time, for tracking and `detect_interval`. The default is the current time if the
        pipeline is live, and otherwise a constant, which a tracker treats as 25 Hz.

        Raises:
            UserError: `trackers` or `masks` has no item for `camera`.
        """
        for name, count in self._camera_counts.items():
            if not 0 <= camera < count:
                raise UserError(f"camera is {camera}, but {name} has {count} item(s). Pass one per camera.")
        submit_time = time.perf_counter()
        if time_s is None:
            time_s = submit_time if self._live else 0.0
        self._statistics.count_frames(camera, received=1)
        if self._frames.put(camera, (frame, camera, submit_time, time_s)):
            self._statistics.count_frames(camera, dropped=1)
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Re-raise the exception that stopped a stage, if there is one."""
        if self._error:
            raise self._error

    def finish(self) -> None:
        """Accept no more frames, wait until all results are delivered, and re-raise any stage's exception."""
        self._frames.close()
        for thread in self._threads:
            thread.join()
        self.raise_if_failed()

    def stop(self, timeout_s: float | None = None) -> bool:
        """Discard the queued frames, and return whether all threads exited within `timeout_s` (None: no limit)."""
        self._abort_stages()
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        for thread in self._threads:
            thread.join(None if deadline is None else max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def __enter__(self) -> Pipeline[Frame]:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.finish()
        else:
            self.stop()

    def _preprocess_frames(self) -> None:
        # Each camera's latest pre-processing duration.
        durations_s: dict[int, float] = {}
        for frames in self._frames:
            for frame, camera, submit_time, time_s in frames:
                start_time = time.perf_counter()
                try:
                    job = Job(frame, camera, submit_time, time_s, validate_image(self._decode(frame)))
                    if mask := self._masks[camera] if self._masks else self._detector.mask:
                        job.mask = mask.scale_to_frame(job.image.size_wh)
                    if self._is_video and camera not in durations_s:
                        self._detector.register_camera(job.image)
                    if self._has_carried_frames:
                        self._preprocess_with_interval(job)
                    else:
                        self._fill_network_input(job)
                except BadFrame as error:
                    self._statistics.count_frames(camera, bad=1)
                    self._on_bad_frame(frame, error)
                    continue
                job.preprocess_s = durations_s[camera] = time.perf_counter() - start_time
                self._inference_stage.submit_job(job)
            if self._live and not self._has_carried_frames and self._frames.wait_for_item():
                # A frame that arrives long before the backend is free would be decoded only to be replaced.
                self._inference_stage.latency_estimator.wait_until_preprocess_due(sum(durations_s.values()))
        self._inference_stage.inputs.close()

    def _fill_network_input(self, job: Job) -> None:
        job.tensor, job.letterboxes = self._detector.preprocess(job.image, self._detector.backend.allocate_input)

    def _preprocess_with_interval(self, job: Job) -> None:
        selector = self._keyframe_selectors[job.camera]
        job.gray = create_flow_image(job.image, self._detector.select_flow_wh(job.image.size_wh))
        selector.assign_segment(job)
        # While a keyframe waits for a busy network, each newer frame replaces it, so the network gets the newest.
        job.is_keyframe = selector.is_keyframe_due(job) or (
            self._live and self._inference_stage.inputs.has_item(job.camera)
        )
        if job.is_keyframe:
            self._fill_network_input(job)
        selector.record_job(job)

    def _postprocess_jobs(self) -> None:
        for job in chain.from_iterable(self._inference_stage.outputs):
            start_time = time.perf_counter()
            detections = self._postprocess_stage.compute_detections(job)
            if detections is None:
                self._statistics.count_frames(job.camera, dropped=1)
                continue
            self._deliver(PipelineResult(job.frame, job.image, detections, job.camera))
            end_time = time.perf_counter()
            self._statistics.count_result(
                job.camera,
                detections,
                job.tile_outputs,
                preprocess_s=job.preprocess_s,
                inference_s=job.inference_s,
                postprocess_s=end_time - start_time,
                latency_s=end_time - job.submit_time,
            )

    def _run_stage(self, stage: Callable[[], None]) -> None:
        try:
            stage()
        except BaseException as error:  # noqa: BLE001 - re-raised on the caller's thread
            if self._error is None or isinstance(self._error, Cancelled):
                self._error = error
            self._abort_stages()

    def _abort_stages(self) -> None:
        for queue in (self._frames, self._inference_stage.inputs, self._inference_stage.outputs):
            queue.close(discard=True)
        self._inference_stage.latency_estimator.record_idle()
