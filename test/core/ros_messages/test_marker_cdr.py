import pytest

pytest.importorskip("rosbags")

from rosbags.typesys import Stores, get_typestore

from edgeyolo_core.ros_messages.marker_cdr import MarkerFields, serialize_markers

MESSAGE_TYPE = "visualization_msgs/msg/MarkerArray"


@pytest.mark.parametrize(("distro", "has_textures"), [("FOXY", False), ("GALACTIC", False), ("HUMBLE", True)])
def test_serialize_markers_matches_rosbags_at_every_string_alignment(distro, has_textures):
    typestore = get_typestore(Stores[f"ROS2_{distro}"])
    for length in range(8):
        frame_id = "f" * length
        fields = [
            MarkerFields("n" * index, index, 9, 2, (1, 2, 3), (4, 5, 6), (0.25, 0.5, 0.75, 1), "é" + "t" * index, 1.0)
            for index in range(8)
        ]
        content = serialize_markers(fields, (7, 8), frame_id, 1.5, has_textures)
        message = typestore.deserialize_cdr(content, MESSAGE_TYPE)
        assert bytes(typestore.serialize_cdr(message, MESSAGE_TYPE)) == content
        assert [(marker.ns, marker.id, marker.text) for marker in message.markers] == [
            (expected.ns, expected.id, expected.text) for expected in fields
        ]
        marker = message.markers[-1]
        assert (marker.header.stamp.sec, marker.header.stamp.nanosec, marker.header.frame_id) == (7, 8, frame_id)
        assert (marker.type, marker.action, marker.lifetime.sec, marker.lifetime.nanosec) == (9, 2, 1, 500_000_000)
        assert (marker.pose.position.y, marker.scale.z, marker.color.b) == (2, 6, 0.75)
        assert (marker.pose.orientation.z, marker.pose.orientation.w) == pytest.approx((0.479426, 0.877583), abs=1e-6)
