"""Kills and restarts the RTSP server of a running detector, and reports the recovery time, result age and memory.

A result's age is measured from the send time that the server draws into its frame before encoding it.
"""

from __future__ import annotations

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from vision_msgs.msg import Detection2DArray

sys.path.insert(0, str(Path(__file__).parents[2] / "test"))

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_ros.nodes.common.detection_messages import get_detection_label
from fixtures.stream_servers import RtspServer
from send_time_detector import decode_age_s
from source_nodes import NETWORK_MS, SourceHarness

_RESTART_COUNT = 5
_PIPELINE = "rtspsrc location={url} protocols=tcp latency=0 ! rtph264depay ! avdec_h264 max-threads=1 ! appsink"
_SIZE_WH = (1280, 720)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--up", type=float, default=3.0, help="Seconds for which the server runs each time.")
    parser.add_argument("--down", type=float, default=1.0, help="Seconds for which it is down.")
    parser.add_argument("--rate", type=int, default=30, help="The frame rate. There is a key frame each second.")
    parser.add_argument("--gstreamer", action="store_true", help="Receive with a GStreamer pipeline, not the URL.")
    arguments = parser.parse_args()
    rate_hz = arguments.rate
    server = RtspServer(SAMPLE_IMAGE_PATH, _SIZE_WH, rate_hz, key_interval=rate_hz)
    source = _PIPELINE.format(url=server.url) if arguments.gstreamer else server.url
    # The arrival time and the age of each result.
    results_s: list[tuple[float, float]] = []

    def on_detections(message: Detection2DArray) -> None:
        results_s.append((time.monotonic(), decode_age_s(get_detection_label(message.detections[0]).score)))

    with ExitStack() as cleanup:
        harness = SourceHarness(cleanup)
        harness.subscribe(Detection2DArray, "own/detections", on_detections)
        detector = harness.start_detector("own", cleanup, ["send_time_detector.py"], source=source)
        with server:
            harness.spin_until(lambda: len(results_s) > rate_hz)
        print(f"720p H.264 at {rate_hz} Hz, with a simulated {NETWORK_MS} ms network. Ages are in frames.\n")
        print("| Restart | First result, s | Its age | Results | Median age | Maximum | Older than 2 | Memory, MB |")
        print("|---|---|---|---|---|---|---|---|")
        for index in range(_RESTART_COUNT):
            harness.spin_for(arguments.down)
            results_s.clear()
            with server:
                start_time_s = time.monotonic()
                harness.spin_until(lambda: results_s)
                harness.spin_for(arguments.up)
                memory_mb = detector.read_memory_mb("VmRSS")
            ages = np.array(results_s)[:, 1] * rate_hz
            print(
                f"| {index + 1} | {results_s[0][0] - start_time_s:.2f} | {ages[0]:.2f} | {len(ages)} "
                f"| {np.median(ages):.2f} | {ages.max():.2f} | {(ages > 2).sum()} | {memory_mb:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
