"""CPU time per frame through `Pipeline` on the TensorRT backend, excluding the resize, with a zero-latency engine.

    python benchmarks/host_overhead.py BASELINE_CHECKOUT MODEL IMAGE...

Each trial is a separate process, and the two checkouts alternate. Each runs its own copy of this script, so that their
internal APIs may differ.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Callable
from unittest.mock import patch

import cv2
import numpy as np

from edgeyolo_core import Detector, Pipeline
from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.model_file.intermediate_outputs import remove_top_k
from null_gpu import use_null_gpu

FRAME_WH = (1280, 720)
# A frame rate of 0 submits frames as fast as the pipeline accepts them, like a video file.
FRAME_COUNTS_BY_RATE_HZ = {0: 2000, 100: 150}
WARM_UP_FRAME_COUNT = 20


def record_cpu_time(function: Callable[..., object], durations_s: list[float]) -> Callable[..., object]:
    """Return a wrapper of `function` that appends the CPU time of each call to `durations_s`."""

    def call_and_record(*arguments: object, **options: object) -> object:
        start_time = time.thread_time()
        result = function(*arguments, **options)
        durations_s.append(time.thread_time() - start_time)
        return result

    return call_and_record


def run_trial(model_path: str, image_path: str) -> dict[str, float]:
    """Return the detection count, and for each frame rate the CPU time per frame in microseconds."""
    cv2.setNumThreads(0)
    frame = cv2.resize(cv2.imread(image_path), FRAME_WH)
    with Detector(model_path, backend="onnxruntime", threads=1) as reference:
        images = reference.preprocess(frame)[0]
        engine_graph = remove_top_k(reference.model.to_onnx(images.shape))
        engine_output = load_graph(engine_graph, model_path, threads=1)(images)
        expected = reference(frame)
    metrics: dict[str, float] = {"detections": len(expected)}
    with use_null_gpu(images.shape, engine_output), Detector(model_path, backend="tensorrt") as detector:
        assert detector(frame).to_records() == expected.to_records()
        for rate_hz, frame_count in FRAME_COUNTS_BY_RATE_HZ.items():
            measure_cpu_time_per_frame_us(detector, frame, WARM_UP_FRAME_COUNT, rate_hz)
            metrics[str(rate_hz)] = measure_cpu_time_per_frame_us(detector, frame, frame_count, rate_hz)
    return metrics


def measure_cpu_time_per_frame_us(detector: Detector, frame: np.ndarray, frame_count: int, rate_hz: int) -> float:
    """Submit `frame` to a pipeline `frame_count` times, and return the CPU time of all threads per processed frame."""
    excluded_s: list[float] = []
    # The sleep between frames belongs to the simulated camera.
    sleep = record_cpu_time(time.sleep, excluded_s)
    with patch.object(cv2, "resize", record_cpu_time(cv2.resize, excluded_s)):
        start_time = time.process_time()
        with Pipeline(detector, lambda _: None, live=bool(rate_hz)) as pipeline:
            for _ in range(frame_count):
                pipeline.submit(frame)
                if rate_hz:
                    sleep(1 / rate_hz)
        cpu_time_s = time.process_time() - start_time - sum(excluded_s)
    return cpu_time_s / pipeline.statistics.processed * 1e6


def run_trial_in_checkout(checkout: Path, model_path: Path, image_path: Path) -> dict[str, float]:
    """Return the result of the `run_trial` function of `checkout`, from a new process."""
    program = "import json, sys; from host_overhead import run_trial; print(json.dumps(run_trial(*sys.argv[1:])))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "benchmarks")])}
    command = [sys.executable, "-c", program, str(model_path.resolve()), str(image_path.resolve())]
    return json.loads(subprocess.run(command, cwd=checkout, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="A checkout of the commit to compare with.")
    parser.add_argument("model", type=Path, help="A model file.")
    parser.add_argument("images", type=Path, nargs="+", help="Image files. Each is resized to 1280x720.")
    parser.add_argument("--rounds", type=int, default=5, help="Trials per checkout and image; default %(default)s.")
    arguments = parser.parse_args()
    baseline_checkout = arguments.baseline.resolve()
    if not (baseline_checkout / "benchmarks/host_overhead.py").is_file():
        parser.error(f"baseline {baseline_checkout} has no benchmarks/host_overhead.py. Use a later commit.")
    current_checkout = Path(__file__).resolve().parents[1]
    print("| Image | Detections | Source | Baseline, µs | This checkout, µs | Ratio |\n|---|---|---|---|---|---|")
    for image_path in arguments.images:
        baseline_trials = []
        current_trials = []
        for _ in range(arguments.rounds):
            baseline_trials.append(run_trial_in_checkout(baseline_checkout, arguments.model, image_path))
            current_trials.append(run_trial_in_checkout(current_checkout, arguments.model, image_path))
        for rate_hz in FRAME_COUNTS_BY_RATE_HZ:
            baseline_us = statistics.median(trial[str(rate_hz)] for trial in baseline_trials)
            current_us = statistics.median(trial[str(rate_hz)] for trial in current_trials)
            source = f"live, {rate_hz} Hz" if rate_hz else "file"
            print(
                f"| {image_path.name} | {baseline_trials[0]['detections']} | {source} | {baseline_us:.0f} | "
                f"{current_us:.0f} | {current_us / baseline_us:.2f} |"
            )


if __name__ == "__main__":
    main()
