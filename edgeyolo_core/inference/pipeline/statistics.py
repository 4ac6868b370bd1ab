"""Frame counters and cumulative stage durations of a pipeline."""

from __future__ import annotations

import operator
import threading
from collections import defaultdict
from dataclasses import astuple, dataclass, replace

from edgeyolo_core.inference.tile_runner import TileOutputs
from edgeyolo_core.structures.detections import Detections


@dataclass
class PipelineStatistics:
    """Cumulative frame counts and durations. The difference of two snapshots gives rates and means.

    Attributes:
        received: Frames that were submitted.
        dropped: Frames that were discarded to keep up with a camera, or submitted after the pipeline closed.
        bad: Frames that raised `BadFrame`.
        processed: Frames whose result was delivered.
        carried: Those of them whose boxes were carried by optical flow, without inference.
        saturated: Results with `Detections.saturated`.
        truncated: Results with `Detections.truncated`.
        preprocess_s: Seconds of decoding and resizing.
        inference_s: Seconds of inference. Each keyframe counts the duration of its entire batch.
        postprocess_s: Seconds of post-processing, including the `deliver` callback.
        latency_s: Seconds from submission to the end of delivery.
        tiles: Tiles of the processed frames, including skipped ones.
        skipped_tiles: Tiles on which the network did not run.
    """

    received: int = 0
    dropped: int = 0
    bad: int = 0
    processed: int = 0
    carried: int = 0
    saturated: int = 0
    truncated: int = 0
    preprocess_s: float = 0.0
    inference_s: float = 0.0
    postprocess_s: float = 0.0
    latency_s: float = 0.0
    tiles: int = 0
    skipped_tiles: int = 0

    def __add__(self, other: PipelineStatistics) -> PipelineStatistics:
        return PipelineStatistics(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: PipelineStatistics) -> PipelineStatistics:
        return PipelineStatistics(*map(operator.sub, astuple(self), astuple(other)))


class StatisticsCollector:
    """Thread-safe `PipelineStatistics` for each camera index."""

    def __init__(self) -> None:
        self._by_camera: dict[int, PipelineStatistics] = defaultdict(PipelineStatistics)
        self._lock = threading.Lock()

    def count_frames(self, camera: int, received: int = 0, dropped: int = 0, bad: int = 0) -> None:
        """Add `received`, `dropped` and `bad` to the counters of `camera`."""
        with self._lock:
            statistics = self._by_camera[camera]
            statistics.received += received
            statistics.dropped += dropped
            statistics.bad += bad

    def count_result(
        self,
        camera: int,
        detections: Detections,
        tile_outputs: TileOutputs | None,
        preprocess_s: float,
        inference_s: float,
        postprocess_s: float,
        latency_s: float,
    ) -> None:
        """Count one processed frame of `camera`, with the flags of its `detections`, its tiles and its durations.

        `preprocess_s`, `inference_s` and `postprocess_s` are the stage durations. `latency_s` is the time from
        submission to delivery.
        """
        with self._lock:
            statistics = self._by_camera[camera]
            statistics.processed += 1
            if detections.carried:
                statistics.carried += 1
            if detections.saturated:
                statistics.saturated += 1
            if detections.truncated:
                statistics.truncated += 1
            if tile_outputs:
                statistics.tiles += tile_outputs.tile_count
                statistics.skipped_tiles += tile_outputs.tile_count - len(tile_outputs.letterboxes)
            statistics.preprocess_s += preprocess_s
            statistics.inference_s += inference_s
            statistics.postprocess_s += postprocess_s
            statistics.latency_s += latency_s

    def get_camera_statistics(self, camera: int) -> PipelineStatistics:
        """Return a snapshot of the statistics of `camera`."""
        with self._lock:
            return replace(self._by_camera[camera])

    def get_total_statistics(self) -> PipelineStatistics:
        """Return a snapshot of the statistics, summed over all cameras."""
        with self._lock:
            return sum(self._by_camera.values(), PipelineStatistics())
