import pytest

pytest.importorskip("rosbags")

import numpy as np

from edgeyolo_core import Detections
from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.ros_messages.detection_cdr import serialize_detections
from edgeyolo_core.ros_messages.detection_parser import parse_detections
from edgeyolo_core.streams.rosbag.message_types import DETECTION_ARRAY_TYPE, create_typestore

DETECTIONS = Detections(np.float32([[10, 20, 50, 30]] * 2), np.full(2, 0.75), np.arange(2), ("cat", "ox"), np.arange(2))


@pytest.mark.parametrize("distro", ["foxy", "humble"])
def test_parse_detections_reads_big_endian_message_and_detection_without_hypothesis(distro):
    typestore = create_typestore(distro)
    is_foxy = distro == "foxy"
    message = typestore.deserialize_cdr(serialize_detections(DETECTIONS, (3, 4), "cam", is_foxy), DETECTION_ARRAY_TYPE)
    message.detections[0].results = []
    content = bytes(typestore.serialize_cdr(message, DETECTION_ARRAY_TYPE, little_endian=False))
    expected_labels = [("", 0, "0"), ("ox", 0.75, "1")]
    assert parse_detections(content, is_foxy) == ((3, 4), "cam", expected_labels, [(10, 20, 50, 30)] * 2, [0, 0])


def test_parse_detections_reads_flow_variance_and_ignores_3d_covariance():
    typestore = create_typestore("humble")
    message = typestore.deserialize_cdr(serialize_detections(DETECTIONS, (3, 4), "cam", False), DETECTION_ARRAY_TYPE)
    for detection, z_variance in zip(message.detections, (0, 1)):
        detection.results[0].pose.covariance = np.diag([2.5, 2.5, z_variance, 0, 0, 0]).ravel()
    content = bytes(typestore.serialize_cdr(message, DETECTION_ARRAY_TYPE))
    assert parse_detections(content, False).flow_variances == [2.5, 0]


@pytest.mark.parametrize("is_foxy", [False, True])
def test_parse_detections_rejects_every_truncation(is_foxy):
    content = serialize_detections(DETECTIONS, (3, 4), "cam", is_foxy)
    for length in range(len(content)):
        with pytest.raises(BadFrame, match=f"of {length} bytes cannot be parsed"):
            parse_detections(content[:length], is_foxy)
