"""The queue between the inference stage and the last stage."""

from __future__ import annotations

from edgeyolo_core.inference.pipeline.job import Job
from edgeyolo_core.inference.pipeline.reorder_buffer import ReorderBuffer
from edgeyolo_core.inference.pipeline.stage_queue import StageQueue
from edgeyolo_core.inference.pipeline.statistics import StatisticsCollector


class KeyframeQueue(StageQueue[Job]):
    """The counterpart of `ReorderBuffer` if every frame is a keyframe. It drops no frame after inference."""

    def __init__(self, statistics: StatisticsCollector) -> None:
        super().__init__(drop_oldest=False)
        self._statistics = statistics

    def add_job(self, job: Job) -> None:
        """Do nothing, since `job` keeps its order without a reserved position."""

    def skip_keyframe(self, job: Job) -> None:
        """Count `job`, which a newer frame has replaced in the inference stage, as dropped."""
        self._statistics.count_frames(job.camera, dropped=1)


def create_output_queue(
    detect_interval: int, live: bool, statistics: StatisticsCollector
) -> KeyframeQueue | ReorderBuffer:
    """Return the queue for `detect_interval`. `ReorderBuffer` explains `live` and `statistics`."""
    return ReorderBuffer(detect_interval, live, statistics) if detect_interval > 1 else KeyframeQueue(statistics)
