"""The detector node with a simulated network, whose one detection has the send time of its frame as its score."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Callable

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "test"))

import simulated_backend
from edgeyolo_ros.cli import main
from fixtures.stream_servers import read_send_time
from source_nodes import NETWORK_MS

# The send time modulo this period is mapped to the scores from 0.5 to 1.
_PERIOD_S = 100


def decode_age_s(score: float) -> float:
    """Return the time since the server sent the 16:9 frame whose detection has `score`."""
    return (time.time() - (2 * score - 1) * _PERIOD_S) % _PERIOD_S


class SendTimeAccelerator(simulated_backend.SimulatedAccelerator):
    def begin_inference(self, images: np.ndarray) -> Callable[[], np.ndarray]:
        wait_for_output = super().begin_inference(images)
        # The rest of the input is padding.
        send_time_s = read_send_time(images[0, : images.shape[2] * 9 // 16])

        def wait_for_scored_output() -> np.ndarray:
            candidates = wait_for_output()
            candidates[0, :, 4] = 0
            candidates[0, 0, 4] = (1 + send_time_s % _PERIOD_S / _PERIOD_S) / 2
            return candidates

        return wait_for_scored_output


if __name__ == "__main__":
    simulated_backend.SimulatedAccelerator = SendTimeAccelerator
    simulated_backend.install_backend(NETWORK_MS, 1)
    sys.exit(main(["detector", *sys.argv[1:]]))
