"""Annotated images: `annotate` in Python, and the detector node's round trip to `detections/image`."""

from __future__ import annotations

import itertools
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Iterator

import numpy as np
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from comparison import Comparison, Inputs
from edgeyolo_core import Detections
from edgeyolo_core.model_file.class_names import COCO_CLASSES
from edgeyolo_core.visualization.annotation import annotate
from edgeyolo_ros.nodes.common.image_messages import to_image_message
from node_round_trip import start_node
from stream_inputs import generate_frames

FEATURES_DIRECTORY = Path(__file__).resolve().parent
sys.path.append(str(FEATURES_DIRECTORY.with_name("nodes")))

import simulated_backend  # noqa: E402

SIZES_WH = {"720p": (1280, 720), "4K": (3840, 2160)}


def create_detections(size_wh: tuple[int, int], count: int) -> Detections:
    """Return random boxes that cover about half of the image."""
    random = np.random.default_rng(0)
    box_sizes = random.uniform(0.2, 1.2, (count, 2)) * size_wh / count**0.5
    top_left = random.random((count, 2)) * (size_wh - box_sizes)
    scores = np.linspace(0.95, 0.3, count)
    return Detections(np.hstack([top_left, top_left + box_sizes]), scores, random.integers(0, 8, count), COCO_CLASSES)


def generate_python_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    command = [sys.executable, FEATURES_DIRECTORY / "ultralytics_peer.py", inputs.work_directory, "plot"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:

        def request_plot(scene: object = None) -> None:
            pickle.dump(scene, peer.stdin)
            peer.stdin.flush()
            assert peer.stdout.readline() == b"\n"

        for (size_name, size_wh), box_count in itertools.product(SIZES_WH.items(), (5, 300)):
            (image,) = generate_frames(inputs, size_wh, 1)
            detections = create_detections(size_wh, box_count)
            rows = np.column_stack([detections.xyxy, detections.score, detections.class_id])
            request_plot((image, rows, COCO_CLASSES))
            yield Comparison(
                f"`annotate`, {size_name}, {box_count} boxes",
                partial(annotate, image, detections),
                "Ultralytics' `plot`",
                request_plot,
                "peer",
                duration_s=0.5,
            )


def generate_node_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    model_path = inputs.work_directory / "simulated.onnx"
    simulated_backend.write_model(model_path)
    output_types = {"detections/image": Image}
    for size_name, box_count in (("720p", 5), ("720p", 300), ("4K", 300)):
        (image,) = generate_frames(inputs, SIZES_WH[size_name], 1)
        messages = {"image": to_image_message(image, Header())}
        width = image.shape[1]
        candidates = simulated_backend.create_candidates(box_count)
        boxes = candidates[candidates[:, 4] > 0, :4][::5] * width / simulated_backend.INPUT_SIDE
        arguments_path = inputs.work_directory / "annotator_floor.pickle"
        arguments_path.write_bytes(pickle.dumps((boxes.astype(int).tolist(), width / 900)))
        detector_command = [
            *(FEATURES_DIRECTORY.with_name("nodes") / "detector_node.py", "--simulate", 0, box_count, "--ros-args"),
            *("-p", f"model:={model_path}", "-p", "backend:=onnxruntime", "-p", "image_reliability:=reliable"),
        ]
        floor_command = [FEATURES_DIRECTORY / "floor_nodes.py", "annotator", arguments_path, "--ros-args"]
        start = partial(start_node, inputs=messages, output_types=output_types)
        with start(detector_command) as detect, start(floor_command) as draw:
            feature = f"`detections/image`, {size_name}, {box_count} boxes, 0 ms network"
            yield Comparison(feature, detect, "An rclpy node that draws in place", draw, "floor")


def generate_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    yield from generate_python_comparisons(inputs)
    yield from generate_node_comparisons(inputs)
