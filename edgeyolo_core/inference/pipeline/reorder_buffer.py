"""Merges the keyframes, which pass through inference, with the carried frames, which bypass it."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from typing import Iterator

import numpy as np

from edgeyolo_core.inference.pipeline.job import NO_PIXELS, Job
from edgeyolo_core.inference.pipeline.statistics import StatisticsCollector

# For each camera. That is 600 MB of BGR images, or 24 frames of 4K.
_MAX_BUFFERED_PIXELS = 200_000_000


class ReorderBuffer:
    """Yields each camera's jobs in their original order: a carried frame waits for the keyframe before it.

    It takes the place of the inference stage's output queue, and holds two intervals for each camera, so that the
    network need not wait while the boxes of one are carried.

    Args:
        interval: The number of frames from one keyframe to the next.
        live: If true, a full buffer drops a carried frame. Otherwise `add_job` blocks.
        statistics: Counts the dropped frames.
    """

    def __init__(self, interval: int, live: bool, statistics: StatisticsCollector) -> None:
        self._max_job_count = 2 * interval + 1
        self._live = live
        self._statistics = statistics
        self._jobs: dict[int, list[Job]] = defaultdict(list)
        # For each camera, the keyframe that has its network output and has not been yielded.
        self._finished_keyframes: dict[int, Job] = {}
        self._is_closed = False
        self._condition = threading.Condition()

    def add_job(self, job: Job) -> None:
        """Append `job` to its camera's sequence. A keyframe must be added before the inference stage gets it."""
        capacity = min(self._max_job_count, max(2, _MAX_BUFFERED_PIXELS // math.prod(job.image.size_wh)))
        with self._condition:
            jobs = self._jobs[job.camera]
            self._condition.wait_for(lambda: self._live or self._is_closed or len(jobs) < capacity)
            if self._is_closed:
                return
            jobs.append(job)
            while len(jobs) > capacity and _remove_densest_carried_job(jobs):
                self._statistics.count_frames(job.camera, dropped=1)
            self._condition.notify_all()

    def skip_keyframe(self, job: Job) -> None:
        """Turn `job`, which a newer frame has replaced in the inference stage, into a carried frame."""
        with self._condition:
            job.is_keyframe = False
            job.tensor = NO_PIXELS
            self._condition.notify_all()

    def put(self, camera: int, job: Job) -> None:
        """Release the keyframe `job` after its inference. Block until the previous one of `camera` has been yielded."""
        with self._condition:
            self._condition.wait_for(lambda: self._is_closed or camera not in self._finished_keyframes)
            self._finished_keyframes[camera] = job
            self._condition.notify_all()

    def close(self, discard: bool = False) -> None:
        """Reject further jobs and wake all waiters. Buffered jobs are still yielded, unless `discard` is set."""
        with self._condition:
            self._is_closed = True
            if discard:
                self._jobs.clear()
            self._condition.notify_all()

    def __iter__(self) -> Iterator[list[Job]]:
        """Yield the next job of each camera that has one ready, so that no camera waits for another."""
        while True:
            with self._condition:
                while not (ready_jobs := self._pop_ready_jobs()):
                    if self._is_closed:
                        return
                    self._condition.wait()
                self._condition.notify_all()
            yield ready_jobs

    def _pop_ready_jobs(self) -> list[Job]:
        ready_jobs = []
        for camera, jobs in self._jobs.items():
            if jobs and self._finished_keyframes.get(camera) is jobs[0]:
                del self._finished_keyframes[camera]
                ready_jobs.append(jobs.pop(0))
            elif jobs and not jobs[0].is_keyframe:
                ready_jobs.append(jobs.pop(0))
        return ready_jobs


def _remove_densest_carried_job(jobs: list[Job]) -> bool:
    """Remove the carried job that leaves the shortest gap, but not the newest. Return whether there was one."""
    submit_times = np.array([job.submit_time for job in jobs])
    # The frame before the first job is no longer known, so its gap is taken to equal the following one.
    gaps = np.concatenate([2 * np.diff(submit_times[:2]), submit_times[2:] - submit_times[:-2]])
    index = next((index for index in gaps.argsort().tolist() if not jobs[index].is_keyframe), None)
    if index is not None:
        del jobs[index]
    return index is not None
