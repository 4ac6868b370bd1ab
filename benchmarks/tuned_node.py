"""The rate that the detector node delivers with a parameter file: tuned_node.py FILE IMAGES --camera WxH --rate HZ.

The real camera node publishes images from the directory IMAGES as raw frames, and the real detector node receives them
over DDS, so run it with scripts/run. The exit status is 1 if the node delivers under 99% of the requested rate.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo
from vision_msgs.msg import Detection2DArray

from edgeyolo_core.imaging.image_files import list_image_files, sample_indices_evenly
from edgeyolo_core.imaging.image_reader import read_image_file
from edgeyolo_core.ros_messages.fields import get_stamp_ns
from edgeyolo_ros.verbs.flags import parse_size_flag

FRAME_COUNT = 20
WARM_UP_S = 2
MIN_RATE_FRACTION = 0.99


def write_frames(image_directory, camera_wh, output_directory):
    """Write unrelated frames, so that no tile is skipped. Like a driver's buffer, a BMP file needs no decompression."""
    paths = list_image_files(image_directory)
    for index in sample_indices_evenly(len(paths), FRAME_COUNT):
        cv2.imwrite(f"{output_directory}/{index}.bmp", cv2.resize(read_image_file(paths[index]), camera_wh))


def receive_results(params_path, frame_directory, rate_hz, duration_s):
    """Return the times in seconds of the camera's frames, and the receive time and frame stamp of each result."""
    namespace = f"/bench_{uuid.uuid4().hex[:6]}"
    node_arguments = {
        "detector": ["--params-file", str(params_path)],
        "camera": ["-p", f"source:={json.dumps(frame_directory)}", "-p", f"rate_hz:={rate_hz}"],
    }
    results = []
    frame_times = []
    with ExitStack() as cleanup:
        processes = []
        for name, arguments in node_arguments.items():
            command = [sys.executable, "-m", "edgeyolo_ros", name, "--ros-args", "-r", f"__ns:={namespace}", *arguments]
            processes.append(cleanup.enter_context(subprocess.Popen(command)))
            cleanup.callback(processes[-1].terminate)
        rclpy.init()
        cleanup.callback(rclpy.try_shutdown)
        node = rclpy.create_node("subscriber", namespace=namespace)
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        # Deserialization waits until the end, since it would compete with the detector for the CPU.
        node.create_subscription(
            Detection2DArray, "detections", lambda data: results.append((time.time(), data)), 100, raw=True
        )
        node.create_subscription(CameraInfo, "camera_info", lambda _: frame_times.append(time.time()), 100, raw=True)
        while not results or time.time() < results[0][0] + WARM_UP_S + duration_s:
            executor.spin_once(timeout_sec=0.1)
            if any(process.poll() is not None for process in processes):
                sys.exit("A node has exited. See its error message above.")
    start_time = results[0][0] + WARM_UP_S
    return [frame_time for frame_time in frame_times if frame_time >= start_time], [
        (receive_time, get_stamp_ns(deserialize_message(data, Detection2DArray).header) / 1e9)
        for receive_time, data in results
        if receive_time >= start_time
    ]


def compute_rate_hz(times):
    """Fit a line to all `times`, since the latency of the first or last one would bias a low rate."""
    return 1 / np.polyfit(np.arange(len(times)), np.subtract(times, times[0]), 1)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("params", metavar="FILE", type=Path)
    parser.add_argument("images", metavar="IMAGES", type=Path)
    parser.add_argument("--camera", metavar="WxH", required=True)
    parser.add_argument("--rate", metavar="HZ", type=float, required=True)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as frame_directory:
        write_frames(arguments.images, parse_size_flag("--camera", arguments.camera), frame_directory)
        frame_times, results = receive_results(arguments.params, frame_directory, arguments.rate, arguments.seconds)
    if len(results) < 2:
        sys.exit(f"The node delivered {len(results)} results in {arguments.seconds:g} s.")
    receive_times, stamps = np.transpose(results)
    delivered_hz = compute_rate_hz(receive_times)
    median_ms, p99_ms = np.percentile(receive_times - stamps, [50, 99]) * 1000
    print(
        f"Requested {arguments.rate:g} Hz, published {compute_rate_hz(frame_times):.2f} Hz, "
        f"delivered {delivered_hz:.2f} Hz: {delivered_hz / arguments.rate:.1%}. "
        f"Latency p50 {median_ms:.1f} ms, p99 {p99_ms:.1f} ms."
    )
    return int(delivered_hz < MIN_RATE_FRACTION * arguments.rate)


if __name__ == "__main__":
    sys.exit(main())
