"""Property tests of the detection serializers and parser against the middleware's, in each vision_msgs layout."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("rclpy")

from edgeyolo_core import Detections
from fixtures.paths import ROOT

# A process can load only one layout, so each gets a subprocess.
ROUND_TRIP_PROGRAM = f"""
import pickle, sys
sys.path.insert(0, {str(ROOT / "test")!r})
from rclpy.serialization import deserialize_message, serialize_message
from std_msgs.msg import Header
from edgeyolo_core.structures.detections_3d import Detections3D
from edgeyolo_ros.nodes.common.detection_messages import *
from fixtures.reference_messages import add_third_party_fields, create_detection_3d_array, create_detection_array
while sys.stdin.buffer.peek():
    detections, frame_id, stamp = pickle.load(sys.stdin.buffer)
    header = Header(frame_id=frame_id)
    header.stamp.sec, header.stamp.nanosec = stamp
    expected = create_detection_array(detections, header)
    actual = deserialize_message(serialize_detection_array(detections, header), type(expected))
    results = [actual == expected]

    labels = [get_detection_label(detection) for detection in expected.detections]
    boxes = [get_box_xyxy(detection) for detection in expected.detections]
    add_third_party_fields(expected, frame_id)
    results.append(parse_detection_array(serialize_message(expected))[:3] == (header, labels, boxes))

    xyxy = detections.xyxy.astype(float)
    covariance = xyxy[:, :3, None] * xyxy[:, None, 1:]
    detections_3d = Detections3D(xyxy[:, :3], xyxy[:, 1:], -xyxy[:, :3], xyxy[:, 0], covariance, covariance / 2)
    expected = create_detection_3d_array(labels, detections_3d, header)
    actual = deserialize_message(serialize_detection_3d_array(labels, detections_3d, header), type(expected))
    print(VISION_MSGS_LAYOUT.lower(), *results, actual == expected, flush=True)
"""
# A ROS string is UTF-8 and NUL-terminated.
ROS_STRINGS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
STAMPS = st.tuples(st.integers(-(2**31), 2**31 - 1), st.integers(0, 2**32 - 1))


@pytest.fixture(scope="module", params=["foxy", "galactic", "humble"])
def layout_and_process(request):
    directory = os.environ.get("EDGEYOLO_MESSAGE_LAYOUTS")
    if not directory:
        pytest.skip("needs the layouts that scripts/run generates")
    layout = request.param
    environment = {
        name: value.replace(f"{directory}/humble", f"{directory}/{layout}") for name, value in os.environ.items()
    }
    command = [sys.executable, "-c", ROUND_TRIP_PROGRAM]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield layout, process


@st.composite
def generate_detections(draw):
    class_names = draw(st.lists(ROS_STRINGS, min_size=1, max_size=4))
    detection_count = draw(st.integers(0, 6))

    def draw_list(elements, length=detection_count):
        return draw(st.lists(elements, min_size=length, max_size=length))

    xyxy = np.float32(draw_list(st.floats(0, 65_500, width=32), 4 * detection_count)).reshape(-1, 4)
    score = np.float32(draw_list(st.floats(0, 1, width=32)))
    class_id = np.intp(draw_list(st.integers(0, len(class_names) - 1)))
    track_id = np.int64(draw_list(st.integers(1, 2**63 - 1))) if draw(st.booleans()) else None
    return Detections(xyxy, score, class_id, tuple(class_names), track_id)


@given(generate_detections(), ROS_STRINGS, STAMPS)
def test_serializers_and_parser_agree_with_reference_messages(layout_and_process, detections, frame_id, stamp):
    layout, process = layout_and_process
    pickle.dump((detections, frame_id, stamp), process.stdin)
    process.stdin.flush()
    assert process.stdout.readline().decode().split() == [layout, "True", "True", "True"]
