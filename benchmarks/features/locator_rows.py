"""The locator node's round trip over DDS, from publishing a frame's inputs to receiving its outputs."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any, Iterator

import cv2
import numpy as np
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import MarkerArray

from comparison import Comparison, Inputs
from edgeyolo_core import Detections
from edgeyolo_ros.nodes.common.detection_messages import serialize_detection_array
from node_round_trip import start_node

FLOOR_SCRIPT = Path(__file__).with_name("floor_nodes.py")
WIDTH, HEIGHT = 640, 480
GROUND_PARAMETERS = ("mode:=ground", "pose_source:=fixed", "mount_z_m:=30", "mount_pitch_deg:=60")


def create_input_messages(inputs: Inputs, detection_count: int, has_depth: bool) -> dict[str, Any]:
    header = Header(frame_id="camera")
    random = np.random.default_rng(0)
    top_left = random.uniform(10, (WIDTH - 100, HEIGHT - 100), (detection_count, 2))
    xyxy = np.hstack([top_left, top_left + random.uniform(20, 80, (detection_count, 2))])
    indices = np.arange(detection_count)
    detections = Detections(
        xyxy, random.random(detection_count), indices % 3, ("person", "car", "bicycle"), indices + 1
    )
    matrix = [585.0, 0.0, WIDTH / 2, 0.0, 585.0, HEIGHT / 2, 0.0, 0.0, 1.0]
    messages = {
        "camera_info": CameraInfo(
            header=header, width=WIDTH, height=HEIGHT, k=matrix, distortion_model="plumb_bob", d=[-0.1, 0.02, 0.0, 0.0]
        ),
        "detections/image_size": CameraInfo(header=header, width=WIDTH, height=HEIGHT),
    }
    if has_depth:
        messages["depth"] = Image(header=header, width=WIDTH, height=HEIGHT, encoding="16UC1", step=2 * WIDTH)
        messages["depth"].data.frombytes(cv2.imread(str(inputs.data_directory / "rgbd/depth.png"), -1).tobytes())
    messages["detections"] = deserialize_message(serialize_detection_array(detections, header), Detection2DArray)
    return messages


def generate_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    for mode, detection_count, has_markers in (
        ("depth", 5, False),
        ("depth", 300, False),
        ("ground", 5, False),
        ("ground", 300, False),
        ("ground", 300, True),
    ):
        messages = create_input_messages(inputs, detection_count, mode == "depth")
        output_types = {"detections_3d": Detection3DArray}
        if has_markers:
            output_types["detections_3d/markers"] = MarkerArray
        parameters = [argument for value in GROUND_PARAMETERS for argument in ("-p", value) if mode == "ground"]
        with start_node(["-m", "edgeyolo_ros", "locator", "--ros-args", *parameters], messages, output_types) as locate:
            responses = locate()
            located_count = len(deserialize_message(responses["detections_3d"], Detection3DArray).detections)
            assert located_count > detection_count / 2
            outputs = [(topic, output_types[topic], content) for topic, content in responses.items()]
            input_types = {topic: type(message) for topic, message in messages.items()}
            arguments_path = inputs.work_directory / "locator_floor.pickle"
            arguments_path.write_bytes(pickle.dumps((input_types, outputs)))
            with start_node([FLOOR_SCRIPT, "locator", arguments_path, "--ros-args"], messages, output_types) as echo:
                feature = f"Locator, {mode}, {detection_count} detections{', with markers' if has_markers else ''}"
                yield Comparison(feature, locate, "An rclpy node that only moves the bytes", echo, "floor")
