"""Benchmarks models: single-frame latency as in the node, and batch throughput as in the EdgeYOLO paper."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Callable, Sequence

import cv2
import numpy as np

from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.imaging.image_reader import read_image_file
from edgeyolo_core.inference.detector import Detector

BENCHMARK_BATCH_SIZE = 16

# Frames per second of the COCO models on a Jetson AGX Xavier, by network and input size: FP16, batch 16, with NMS.
# From arXiv 2302.07483 and its authors' model table.
PUBLISHED_THROUGHPUT_HZ = {
    ("edgeyolo_tiny_lrelu", 416): 206,
    ("edgeyolo_tiny_lrelu", 640): 109,
    ("edgeyolo_tiny", 416): 136,
    ("edgeyolo_tiny", 640): 67,
    ("edgeyolo_s", 640): 53,
    ("edgeyolo_m", 640): 46,
    ("edgeyolo", 640): 34,
}


@dataclass(frozen=True)
class ModelBenchmarkResult:
    """The metrics of one model. The field names are the keys of `bench --json`.

    Attributes:
        model: The model's file name, or its path if two models have the same file name.
        backend: The backend's description.
        input_wh: The network's input size in pixels.
        latency_ms: The median latency of one frame, from pixels to detections.
        latency_p95_ms: The 95th percentile of that latency.
        batch_hz: The median throughput in frames per second, from preprocessed batches to detections.
        published_hz: The published throughput for this network and input size, or None.
    """

    model: str
    backend: str
    input_wh: tuple[int, int]
    latency_ms: float
    latency_p95_ms: float
    batch_hz: float
    published_hz: int | None


class _BenchmarkSubject:
    """One detector, with its inputs and the samples of all its trials."""

    def __init__(self, detector: Detector, size_wh: tuple[int, int] | None) -> None:
        self._detector = detector
        self._image = cv2.resize(read_image_file(SAMPLE_IMAGE_PATH), size_wh or detector.model.info.default_wh)
        single_image_batch, self._views = detector.preprocess(self._image)
        self._batch = np.repeat(single_image_batch, BENCHMARK_BATCH_SIZE, 0)
        self._latencies_s: list[float] = []
        self._throughputs_hz: list[float] = []
        # Engines are built here, before anything is timed.
        for images in (single_image_batch, self._batch):
            detector.backend.infer(images)

    def run_trial(self, duration_s: float) -> None:
        """Measure latency for half of `duration_s`, and throughput for the other half."""
        self._latencies_s += measure_call_durations(lambda: self._detector(self._image), duration_s / 2)
        self._throughputs_hz.append(self._measure_throughput_hz(duration_s / 2))

    def summarize_trials(self, model_name: str) -> ModelBenchmarkResult:
        """Return the statistics of all trials, labeled with `model_name`."""
        height, width = self._batch.shape[1:3]
        median_ms, p95_ms = (np.percentile(self._latencies_s, [50, 95]) * 1000).tolist()
        network_name = self._detector.model.info.origin.partition(" ")[0]
        return ModelBenchmarkResult(
            model=model_name,
            backend=self._detector.backend.description,
            input_wh=(width, height),
            latency_ms=median_ms,
            latency_p95_ms=p95_ms,
            batch_hz=float(np.median(self._throughputs_hz)),
            published_hz=PUBLISHED_THROUGHPUT_HZ.get((network_name, width)) if width == height else None,
        )

    def _measure_throughput_hz(self, duration_s: float) -> float:
        backend = self._detector.backend
        start_time = time.perf_counter()
        # One batch is always in flight, so that an asynchronous backend computes during postprocessing.
        in_flight = [backend.begin_inference(self._batch)]

        def process_next_batch() -> None:
            in_flight.append(backend.begin_inference(self._batch))
            self._postprocess_batch(in_flight.pop(0)())

        batch_count = len(measure_call_durations(process_next_batch, duration_s)) + 1
        self._postprocess_batch(in_flight.pop()())
        return batch_count * BENCHMARK_BATCH_SIZE / (time.perf_counter() - start_time)

    def _postprocess_batch(self, outputs: np.ndarray) -> None:
        for candidates in outputs:
            self._detector.postprocess(candidates[None], self._views)


def measure_call_durations(function: Callable[[], object], duration_s: float) -> list[float]:
    """Call `function` repeatedly for `duration_s`, at least once. Return the duration of each call in seconds."""
    timestamps = [time.perf_counter()]
    while len(timestamps) == 1 or timestamps[-1] - timestamps[0] < duration_s:
        function()
        timestamps.append(time.perf_counter())
    return np.diff(timestamps).tolist()


def benchmark_models(
    detectors: Sequence[Detector], size_wh: tuple[int, int] | None, trial_duration_s: float, round_count: int
) -> list[ModelBenchmarkResult]:
    """Benchmark `detectors` in alternating trials, so that thermal throttling and other load affect them equally.

    Args:
        detectors: The detectors to compare.
        size_wh: The frame size in pixels, or None for each model's default input size.
        trial_duration_s: The duration of one trial.
        round_count: The number of trials per detector.

    Returns:
        One result per detector, in the same order.
    """
    subjects = [_BenchmarkSubject(detector, size_wh) for detector in detectors]
    for subject in ProgressBar(subjects * round_count, "Benchmarking", leave=False, disable=None):
        subject.run_trial(trial_duration_s)
    paths = [detector.model.path for detector in detectors]
    has_unique_file_names = len({path.name for path in paths}) == len(set(paths))
    model_names = [path.name if has_unique_file_names else str(path) for path in paths]
    return [subject.summarize_trials(name) for subject, name in zip(subjects, model_names)]
