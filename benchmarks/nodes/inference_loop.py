"""Calls a backend in a loop, without ROS.

Each line on stdin is a duration in seconds. The response is a JSON line of the call durations and the detection count.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Callable

import cv2
import numpy as np

import simulated_backend
from edgeyolo_core import Detector
from edgeyolo_ros.profiling.model_benchmark import measure_call_durations


def create_inference_function(arguments: argparse.Namespace, image: np.ndarray) -> Callable[[], int]:
    """Return a function that runs one inference on `image` and returns the detection count."""
    if arguments.simulate:
        simulated_backend.install_backend(*arguments.simulate)
    detector = Detector(arguments.model, backend=arguments.backend, score_threshold=arguments.score_threshold)
    batch = detector.preprocess(image)[0]
    detection_count = len(detector(image))

    def run_backend() -> int:
        detector.backend.infer(batch)
        return detection_count

    return run_backend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("--simulate", nargs=2, type=int, metavar=("MS", "OBJECTS"))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--score-threshold", type=float, default=0.25)
    arguments = parser.parse_args()
    # Redirect the output of libraries to stderr, so that it is not parsed as a response.
    with os.fdopen(os.dup(1), "w") as responses:
        os.dup2(2, 1)
        run_inference = create_inference_function(arguments, cv2.imread(arguments.image))
        detection_count = run_inference()
        for line in sys.stdin:
            durations_s = measure_call_durations(run_inference, float(line))
            print(json.dumps([durations_s, detection_count]), file=responses, flush=True)


if __name__ == "__main__":
    main()
