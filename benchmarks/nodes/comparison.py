"""Compares subjects in one scenario. Their trials are interleaved, so that a change in load affects all equally."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Sequence

import cv2
import numpy as np

from edgeyolo_core import UserError
from edgeyolo_core.imaging.letterbox import apply_letterbox
from edgeyolo_core.streams.sinks import write_image
from metrics import ComparisonResult, Scenario, SubjectMetrics
from trials import ChildProcess, Harness, NodeProcess, Subject, Throughput, TrialResult

# The camera rate relative to the network's. A slightly faster camera saturates the network and uses little CPU.
_SATURATION_FACTOR = 1.1
# The factor for a network whose inference time is estimated from the latency.
_ESTIMATED_SATURATION_FACTOR = 1.4


@dataclass(frozen=True)
class ComparisonRunner:
    harness: Harness
    source_image: np.ndarray
    round_count: int
    trial_duration_s: float

    def write_frame(self, size_wh: tuple[int, int]) -> Path:
        """Write the source image, resized to the height of `size_wh` and repeated across its width."""
        width, height = size_wh
        path = self.harness.directory / f"{width}x{height}.bmp"
        source_height, source_width = self.source_image.shape[:2]
        tile_width = max(1, source_width * height // source_height)
        tile = np.empty((height, tile_width, 3), np.uint8)
        apply_letterbox(self.source_image, tile, "stretch")
        write_image(path, cv2.repeat(tile, 1, math.ceil(width / tile_width))[:, :width])
        return path

    def compare_subjects(
        self, scenario: Scenario, subjects: Sequence[Subject], measure_throughput: bool = True
    ) -> ComparisonResult:
        """Measure `subjects` in `scenario`. Raise `UserError` if one misses or adds a simulated object."""
        print(scenario, file=sys.stderr)
        trials: list[list[TrialResult]] = [[] for _ in subjects]
        throughputs: list[list[Throughput]] = [[] for _ in subjects]
        frame_path = self.write_frame(scenario.camera_wh)
        with self.harness.start_subjects(subjects, frame_path, scenario.transport) as processes:
            for process in processes:
                process.warm_up()
            for _ in range(self.round_count):
                for index, process in enumerate(processes):
                    trial = process.run_trial(scenario.rate_hz, self.trial_duration_s)
                    trials[index].append(trial)
                    if measure_throughput:
                        throughputs[index].append(self._measure_saturated_throughput(process, trial, scenario))
            rows = list(map(_summarize_trials, subjects, processes, trials, throughputs))
        if scenario.objects is not None:
            for row in rows:
                if not row.contender.startswith("echo") and row.detections != scenario.objects:
                    raise UserError(f"{row.contender} reported {row.detections:g} objects, not {scenario.objects}.")
        return ComparisonResult(scenario, rows)

    def _measure_saturated_throughput(
        self, process: ChildProcess, trial: TrialResult, scenario: Scenario
    ) -> Throughput:
        """Measure the throughput with a faster camera, unless `trial` already saturated the subject."""
        if isinstance(process, NodeProcess):
            if scenario.network_ms:
                rate_hz = _SATURATION_FACTOR * 1000 / scenario.network_ms
                return process.measure_throughput(rate_hz, self.trial_duration_s)
            if trial.frame_rate_hz < _SATURATION_FACTOR * trial.result_rate_hz:
                # The inference time of a real network is unknown, but it dominates the latency.
                rate_hz = _ESTIMATED_SATURATION_FACTOR * 1000 / trial.latencies_ms.min()
                return process.measure_throughput(rate_hz, self.trial_duration_s)
        return Throughput(trial.result_rate_hz, trial.frame_rate_hz)


def _compute_latency_growth(latencies_ms: np.ndarray) -> float:
    third_count = max(1, len(latencies_ms) // 3)
    return float(np.median(latencies_ms[-third_count:]) / np.median(latencies_ms[:third_count]))


def _summarize_trials(
    subject: Subject, process: ChildProcess, trials: list[TrialResult], throughputs: list[Throughput]
) -> SubjectMetrics:
    latencies_ms = np.concatenate([trial.latencies_ms for trial in trials])
    camera_rates_hz = [throughput.frame_rate_hz for throughput in throughputs]
    return SubjectMetrics(
        contender=subject.name,
        p50_ms=[float(np.median(trial.latencies_ms)) for trial in trials],
        p99_ms=float(np.percentile(latencies_ms, 99)),
        samples=len(latencies_ms),
        growth=median(_compute_latency_growth(trial.latencies_ms) for trial in trials),
        dropped=median(trial.dropped_fraction for trial in trials),
        saturated_hz=[throughput.result_rate_hz for throughput in throughputs],
        saturating_camera_hz=median(camera_rates_hz) if camera_rates_hz and subject.is_node else None,
        cpu_ms=median(trial.cpu_ms_per_result for trial in trials),
        peak_mb=process.read_memory_mb("VmHWM"),
        detections=median(trial.detection_count for trial in trials),
        imports_torch=process.has_loaded_torch(),
    )
