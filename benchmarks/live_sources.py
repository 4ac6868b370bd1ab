"""Compare `open_source` with a plain cv2.VideoCapture loop on an RTSP stream: result age and CPU time a result.

Each consumer resizes the frame for a 640-pixel network and then sleeps for the network's latency. It needs
gst-rtsp-server; see .ci/run.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Generator

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))

from edgeyolo_core.datasets.summary import format_table
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.streams.sources import open_source
from fixtures.stream_servers import RtspServer, read_send_time

_INPUT_WH = (640, 360)
# The frame size, the frame rate and the network's latency in seconds. In the last, the network is too slow.
_CASES = (((640, 360), 30, 0.005), ((3840, 2160), 15, 0.005), ((640, 360), 30, 0.05))
_WARM_UP_S = 1.0


def iterate_with_opencv(url: str) -> Generator[np.ndarray, None, None]:
    """Yield each frame of `url` at the network's size, as most programs read a camera."""
    capture = cv2.VideoCapture(url)
    try:
        while (image := capture.read()[1]) is not None:
            yield cv2.resize(image, _INPUT_WH)
    finally:
        capture.release()


def iterate_with_open_source(url: str) -> Generator[np.ndarray, None, None]:
    """Yield the newest frame of `url` at the network's size, as the detector does."""
    for frame in open_source(url):
        assert frame.read_lazy_image
        yield cv2.resize(frame.read_lazy_image().decode_at_least(_INPUT_WH), _INPUT_WH)


def measure_trial(images: Generator[np.ndarray, None, None], latency_s: float, duration_s: float) -> list[float]:
    """Return the time to the first frame, the median age of a result and the CPU time a result, in milliseconds."""
    with closing(images):
        start_time_s = time.monotonic()
        next(images)
        first_time_s = time.monotonic()
        while time.monotonic() < first_time_s + _WARM_UP_S:
            next(images)
        start_cpu_s = time.process_time()
        ages_s = []
        while time.monotonic() < first_time_s + _WARM_UP_S + duration_s:
            image = next(images)
            time.sleep(latency_s)
            ages_s.append(time.time() - read_send_time(image))
        cpu_s = (time.process_time() - start_cpu_s) / len(ages_s)
    return [1000 * value for value in (first_time_s - start_time_s, statistics.median(ages_s), cpu_s)]


def main() -> None:
    """Print the medians of alternating trials."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.5, help="The duration of a trial.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    subjects = {"cv2.VideoCapture": iterate_with_opencv, "open_source": iterate_with_open_source}
    rows: list[list[object]] = [["Stream", "Network, ms", "Reader", "First frame, ms", "Age, ms", "CPU, ms"]]
    for size_wh, rate_hz, latency_s in _CASES:
        trials: dict[str, list[list[float]]] = {name: [] for name in subjects}
        for _ in range(arguments.rounds):
            for name, iterate_images in subjects.items():
                with RtspServer(SAMPLE_IMAGE_PATH, size_wh, rate_hz, key_interval=rate_hz) as server:
                    trials[name].append(measure_trial(iterate_images(server.url), latency_s, arguments.seconds))
        for name, metrics in trials.items():
            stream = "{}x{} at {} Hz".format(*size_wh, rate_hz)
            rows.append([stream, f"{latency_s * 1000:g}", name, *(f"{value:.1f}" for value in np.median(metrics, 0))])
    print(format_table(rows))


if __name__ == "__main__":
    main()
