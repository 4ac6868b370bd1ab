import array
import json
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import Image

from edgeyolo_core import UserError
from edgeyolo_core.imaging.encodings import decode_image_message
from edgeyolo_ros.nodes.common import detection_messages
from edgeyolo_ros.nodes.common.image_messages import to_image_message
from fixtures.paths import ROOT
from fixtures.ros import create_frame, create_header, publish_until
from fixtures.spot_model import create_spot_image

RELEASED_TYPE_HASHES = {
    "humble": {
        "Detection2DArray": "214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968",
        "Detection3DArray": "793f5eab9595ac1c0da07873cc859db42eae51f0ee76056db8562515d830e018",
        "LabelInfo": "3d37df4015cdf660cc851c51897f2acd957e1ca6205ba0a99aebffb9406b0783",
        "VisionInfo": "95d3116a17484ad91c9a2686e1d54890bbfc3ff6c6a2de137738c4950d45d284",
    },
    "foxy": {
        "Detection2DArray": "95ee3e1d7bb5d964002ee26fafddef788fa45cea15bb281703ebb2b920065cce",
        "Detection3DArray": "934b1d7af4598172fe9988def0c7172855345bfcc621cbd6ab0d598d258f4326",
    },
}
# For each layout, the expressions for the center x and y, class name, score and track ID.
FIELD_EXPRESSIONS = {
    "humble": "center.position.x, center.position.y, result.hypothesis.class_id, result.hypothesis.score, detection.id",
    "galactic": "center.x, center.y, result.hypothesis.class_id, result.hypothesis.score, detection.id",
    "foxy": "center.x, center.y, result.id, result.score, detection.is_tracking and detection.tracking_id",
}


@pytest.mark.parametrize("layout", RELEASED_TYPE_HASHES)
def test_generated_message_types_match_released_type_hashes(layouts_directory, layout):
    for name, expected in RELEASED_TYPE_HASHES[layout].items():
        description = json.loads((layouts_directory / layout / f"share/vision_msgs/msg/{name}.json").read_text())
        hashes = {entry["type_name"]: entry["hash_string"] for entry in description["type_hashes"]}
        assert hashes[f"vision_msgs/msg/{name}"] == f"RIHS01_{expected}"


@pytest.mark.parametrize("layout", FIELD_EXPRESSIONS)
def test_detection_fields_have_same_values_in_every_layout(layout_environment, layout):
    program = f"""
import json, numpy as np
from rclpy.serialization import deserialize_message
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray
from edgeyolo_core import Detections
from edgeyolo_core.structures.detections_3d import Detections3D
from edgeyolo_ros.nodes.common.detection_messages import (
    get_box_xyxy, get_detection_label, serialize_detection_3d_array, serialize_detection_array
)
xyxy = np.float32([[10, 20, 50, 30]])
detections = Detections(xyxy, np.float32([0.75]), np.array([1]), ("cat", "cône"), np.array([7]))
(detection,) = deserialize_message(serialize_detection_array(detections, Header()), Detection2DArray).detections
(result,) = detection.results
center = detection.bbox.center
fields_2d = [{FIELD_EXPRESSIONS[layout]}, detection.bbox.size_x, detection.bbox.size_y, get_box_xyxy(detection)]

detections_3d = Detections3D(*np.arange(9.0).reshape(3, 1, 3), np.zeros(1), *np.zeros((2, 1, 3, 3)))
content = serialize_detection_3d_array([get_detection_label(detection)], detections_3d, Header())
(detection_3d,) = deserialize_message(content, Detection3DArray).detections
vectors = [detection_3d.results[0].pose.pose.position, detection_3d.bbox.center.position, detection_3d.bbox.size]
fields_3d = [*get_detection_label(detection_3d), *(vector.z for vector in vectors)]
print(json.dumps([fields_2d, fields_3d]))
"""
    fields_2d, fields_3d = json.loads(subprocess.check_output([sys.executable, "-c", program], env=layout_environment))
    assert fields_2d == [30, 25, "cône", 0.75, "7", 40, 10, [10, 20, 50, 30]]
    assert fields_3d == ["cône", 0.75, "7", 2, 5, 8]


@pytest.mark.parametrize("layout", FIELD_EXPRESSIONS)
def test_serialized_detections_match_reference_message_at_every_string_alignment(layout_environment, layout):
    program = f"""
import itertools, sys, numpy as np
sys.path.insert(0, {str(ROOT / "test")!r})
from rclpy.serialization import deserialize_message, serialize_message
from std_msgs.msg import Header
from edgeyolo_core import Detections
from edgeyolo_ros.nodes.common.detection_messages import serialize_detection_array
from fixtures.reference_messages import create_detection_array
rng = np.random.RandomState(0)
class_names = (*("x" * length for length in range(1, 9)), "cône", "人")
match_count = 0
for length, count, is_tracked in itertools.product(range(9), (0, 1, 40), (False, True)):
    header = Header(frame_id="f" * length)
    header.stamp.sec, header.stamp.nanosec = 2**31 - 1 - length, 999_999_999
    xyxy = np.float32(rng.rand(count, 4) * 4000)
    scores = np.float32(rng.rand(count))
    track_ids = 10 ** rng.randint(0, 9, count) if is_tracked else None
    detections = Detections(xyxy, scores, rng.randint(0, len(class_names), count), class_names, track_ids)
    serialized = serialize_detection_array(detections, header)
    expected = create_detection_array(detections, header)
    # The bytes are not compared, since the middleware leaves its padding uninitialized and may pad the end.
    has_same_length = 0 <= len(serialize_message(expected)) - len(serialized) < 4
    if has_same_length and deserialize_message(serialized, type(expected)) == expected:
        match_count += 1
print(match_count)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program], env=layout_environment)) == 54


def test_check_message_layout_rejects_mismatched_layout(monkeypatch):
    detection_messages.check_message_layout()
    monkeypatch.setattr(detection_messages, "VISION_MSGS_LAYOUT", "Foxy")
    with pytest.raises(UserError, match=r"vision_msgs at .* has an unsupported message layout"):
        detection_messages.check_message_layout()


@pytest.mark.parametrize("layout", ["foxy", "galactic"])
def test_detector_publishes_in_older_layout(harness, layout_environment, layout):
    program = f"""
import rclpy, vision_msgs.msg as vision
def print_fields_and_exit(message):
    (detection,) = message.detections
    (result,) = detection.results
    center = detection.bbox.center
    print({FIELD_EXPRESSIONS[layout]})
    raise SystemExit
rclpy.init()
node = rclpy.create_node("subscriber")
node.create_subscription(vision.Detection2DArray, "{harness.namespace}/old", print_fields_and_exit, 10)
rclpy.spin(node)
"""
    harness.start_detector("-r", "detections:=old", env=layout_environment)
    camera = harness.create_publisher()
    with subprocess.Popen([sys.executable, "-c", program], env=layout_environment, stdout=subprocess.PIPE) as process:
        try:
            publish_until(lambda: process.poll() is not None, camera, create_frame(1))
        finally:
            process.kill()
        center_x, center_y, class_name = process.stdout.read().split()[:3]
    assert (float(center_x), float(center_y)) == pytest.approx((320, 180), abs=0.01)
    assert class_name == b"red"


@pytest.mark.opencv4
@pytest.mark.parametrize(
    ("encoding", "channel_count"),
    [("bgr8", 3), ("rgb8", 3), ("bgra8", 4), ("rgba8", 4), ("mono8", 1)]
    # PyPI's cv_bridge lacks grbg and YUYV. The tests of imaging/encodings.py cover those with literal values.
    + [(f"bayer_{pattern}8", 1) for pattern in ("rggb", "bggr", "gbrg")],
)
def test_decode_image_message_matches_cv_bridge(encoding, channel_count):
    bridge = pytest.importorskip("cv_bridge").CvBridge()
    data = np.random.RandomState(0).bytes(12 * 16 * channel_count)
    message = Image(width=16, height=12, step=16 * channel_count, encoding=encoding, data=data)
    assert np.array_equal(decode_image_message(message), bridge.imgmsg_to_cv2(message, "bgr8"))


def test_to_image_message_assigns_array_type_that_rclpy_does_not_validate_per_byte(monkeypatch):
    assigned_types = []
    data_property = Image.data

    def record_and_set_data(message, value):
        assigned_types.append(type(value))
        data_property.fset(message, value)

    monkeypatch.setattr(Image, "data", data_property.setter(record_and_set_data))
    image = create_spot_image((1920, 1080))[:, ::-1]
    assert np.array_equal(decode_image_message(to_image_message(image, create_header(1))), image)
    assert assigned_types == [array.array]
