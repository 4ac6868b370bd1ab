"""The pipeline's inference stage: batching of frames, and the timing of an accelerator's next batch."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Callable, Iterable, NamedTuple

import numpy as np

from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.job import Job
from edgeyolo_core.inference.pipeline.latency_estimator import LatencyEstimator
from edgeyolo_core.inference.pipeline.output_queue import create_output_queue
from edgeyolo_core.inference.pipeline.stage_queue import StageQueue
from edgeyolo_core.inference.pipeline.statistics import StatisticsCollector
from edgeyolo_core.inference.tile_selection import TileSelector


class _Batch(NamedTuple):
    jobs: list[Job]
    get_output: Callable[[], np.ndarray]
    shape: tuple[int, ...]
    start_time: float


class InferenceStage:
    """Runs the jobs in `inputs` through `detector`'s backend in batches, and puts them in `outputs`.

    If `live`, a newer job replaces the queued job of its camera, and `statistics` counts that one as dropped. With a
    `detect_interval` above 1, `outputs` is a `ReorderBuffer`, in which it becomes a carried frame instead.

    Tiles are selected here, if `skip_tiles`, because only this stage has the previous frame's output in time, and
    sees no frame that is later dropped. With `for_tracker`, low-confidence boxes keep a tile running too.
    """

    def __init__(
        self,
        detector: Detector,
        statistics: StatisticsCollector,
        *,
        live: bool,
        skip_tiles: bool,
        for_tracker: bool,
        detect_interval: int,
    ) -> None:
        self._for_tracker = for_tracker
        self._detector = detector
        self._live = live
        self.inputs: StageQueue[Job] = StageQueue(drop_oldest=live)
        self.outputs = create_output_queue(detect_interval, live, statistics)
        self.latency_estimator = LatencyEstimator(detector.backend.is_asynchronous)
        self._last_end_time = 0.0
        self._is_tiled = bool(detector.backend_settings.tile)
        self._tile_selectors: dict[int, TileSelector] | None = defaultdict(TileSelector) if skip_tiles else None

    def submit_job(self, job: Job) -> None:
        """Enqueue `job`. Unless the stage is live, block while its camera's queue is full."""
        self.outputs.add_job(job)
        if job.is_keyframe:
            for replaced_job in self.inputs.put(job.camera, job):
                self.outputs.skip_keyframe(replaced_job)

    def run(self) -> None:
        """Process jobs until `inputs` is closed and empty, and then close `outputs`."""
        self._detector.warm_up()
        running: _Batch | None = None
        has_backlog = False
        for ready_jobs in self.inputs:
            if running and self._live and not self._can_enqueue_without_blocking(running, ready_jobs):
                self._finish_batch(running)
                running = None
            for jobs in self._group_jobs_by_shape(ready_jobs):
                previous = running
                running = self._start_batch(jobs, is_queued=bool(previous))
                if previous:
                    self._finish_batch(previous, next_batch=running)
                if not self._wait_for_job_to_queue(running, has_backlog):
                    self._finish_batch(running)
                    running = None
            has_backlog = bool(running) or self.inputs.wait_for_item(0)
        if running:
            self._finish_batch(running)
        self.outputs.close()

    def _start_batch(self, jobs: list[Job], is_queued: bool) -> _Batch:
        tensors = [job.tensor for job in jobs]
        start_time = time.perf_counter()
        shape = (sum(map(len, tensors)), *tensors[0].shape[1:])
        if self._live:
            self.latency_estimator.record_start(shape, start_time, is_queued)
        return _Batch(jobs, self._detector.batcher.start_inference(*tensors), shape, start_time)

    def _wait_for_job_to_queue(self, running: _Batch, has_backlog: bool) -> bool:
        """Return whether a job is ready to be queued on the accelerator behind `running`.

        The wait ends before `running` does, so a late job delays no result.
        """
        # The tiles of `running` are not enqueued yet, and must precede the next frame.
        if self._is_tiled or not self._detector.backend.is_asynchronous:
            return False
        if not self._live:
            return self.inputs.wait_for_item(0)
        # While inference keeps up with the camera, waiting could only delay the result.
        if not (has_backlog and self._is_single_backend_call(running.shape[0])):
            return False
        # A frame that is queued any earlier only gains latency in the accelerator's queue.
        self.latency_estimator.wait_until_input_due()
        return self.inputs.wait_for_item(self.latency_estimator.remaining_s)

    def _can_enqueue_without_blocking(self, running: _Batch, jobs: list[Job]) -> bool:
        """Return whether `jobs` start without blocking. A load or several backend calls would delay `running`."""
        is_loaded = all(job.tensor.shape[1:] == running.shape[1:] for job in jobs)
        return is_loaded and self._is_single_backend_call(sum(len(job.tensor) for job in jobs))

    def _is_single_backend_call(self, image_count: int) -> bool:
        return image_count in (self._detector.batcher.batch_size, self._detector.model.fixed_batch or 1)

    def _group_jobs_by_shape(self, jobs: list[Job]) -> Iterable[list[Job]]:
        """Return `jobs` grouped by input shape, after loading the network for each shape. Tiled jobs run singly."""
        had_to_load = False
        for job in jobs:
            had_to_load |= self._detector.load_networks(job.image.size_wh)
        groups: dict[tuple[int, ...], list[Job]] = {}
        for job in jobs:
            if had_to_load and self._live and self.inputs.has_item(job.camera):
                # The frame is stale: an engine build takes minutes, and a newer frame is queued.
                self.outputs.skip_keyframe(job)
            else:
                groups.setdefault(job.tensor.shape[1:], []).append(job)
        return [[job] for group in groups.values() for job in group] if self._is_tiled else groups.values()

    def _finish_batch(self, batch: _Batch, next_batch: _Batch | None = None) -> None:
        """Wait for the output of `batch`, and pass its jobs to `outputs`. `next_batch` is queued behind it."""
        request_time = time.perf_counter()
        candidates = self._run_tiles(batch) if self._is_tiled else batch.get_output()
        end_time = time.perf_counter()
        # The duration excludes the time that it was queued behind the previous batch.
        duration_s = end_time - max(batch.start_time, self._last_end_time)
        self._last_end_time = end_time
        if self._live:
            self.latency_estimator.record_duration(batch.shape, duration_s, wait_s=end_time - request_time)
            if next_batch:
                self.latency_estimator.record_start(next_batch.shape, end_time)
            else:
                self.latency_estimator.record_idle()
        for index, job in enumerate(batch.jobs):
            job.tensor = candidates[index : index + 1]
            job.inference_s = duration_s
            self.outputs.put(job.camera, job)

    def _run_tiles(self, batch: _Batch) -> np.ndarray:
        """Set the `tile_outputs` of the only job of `batch`, and return the output for its full frame."""
        (job,) = batch.jobs
        selector = None if self._tile_selectors is None else self._tile_selectors[job.camera]
        candidates, job.tile_outputs = self._detector.run_tiles(
            job.image, batch.get_output, job.letterboxes, selector, self._for_tracker, job.mask
        )
        return candidates
