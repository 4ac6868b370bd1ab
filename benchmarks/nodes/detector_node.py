"""The detector node, optionally with a simulated network or with sequential instead of pipelined stages."""

from __future__ import annotations

import argparse
import sys
from typing import Any, Callable

import simulated_backend
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.pipeline import PipelineResult
from edgeyolo_core.inference.pipeline.statistics import PipelineStatistics
from edgeyolo_ros.cli import main
from edgeyolo_ros.nodes.detector import model_manager


class SequentialPipeline:
    """A replacement for `Pipeline` that runs all stages in the subscription callback."""

    def __init__(self, detector: Detector, deliver: Callable[[Any], None], decode: Callable[[Any], Any], **_: Any):
        self._detector = detector
        self._deliver = deliver
        self._decode = decode

    def submit(self, frame: Any, camera: int, _time_s: float | None) -> None:
        image = self._decode(frame)
        self._deliver(PipelineResult(frame, image, self._detector(image), camera))

    def get_camera_statistics(self, _: int) -> PipelineStatistics:
        return PipelineStatistics()

    def raise_if_failed(self) -> None:
        pass

    def stop(self, _: float) -> bool:
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--simulate", nargs=2, type=int, metavar=("MS", "OBJECTS"))
    parser.add_argument("--sequential", action="store_true")
    parser.add_argument("--synchronous", action="store_true", help="The simulated network has no queue.")
    arguments, ros_arguments = parser.parse_known_args()
    if arguments.simulate:
        simulated_backend.install_backend(*arguments.simulate, arguments.synchronous)
    if arguments.sequential:
        model_manager.Pipeline = SequentialPipeline
    sys.exit(main(["detector", *ros_arguments]))
