import time

import numpy as np
import pytest

pytest.importorskip("rclpy")

from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry
from sensor_msgs.msg import CameraInfo, Image
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from edgeyolo_core import Detections
from edgeyolo_ros.nodes.common.detection_messages import get_detection_label
from fixtures.locator_messages import create_depth_message, get_position
from fixtures.paths import ROOT
from fixtures.reference_messages import create_detection_array
from fixtures.ros import BEST_EFFORT, RELIABLE, create_header
from fixtures.scenes import create_camera_info_fields, create_optical_rotation, create_standing_object, project_to_box
from fixtures.waiting import wait_until

BOX = [380, 190, 460, 290]


class LocatorClient:
    """Starts a locator process, with a publisher for each topic in `input_types`. Each request advances time by 1 s."""

    def __init__(self, harness, input_types, *ros_args, **parameters):
        self._harness = harness
        self._next_stamp_sec = 101
        self._results = harness.collect_messages(Detection3DArray, "detections_3d")
        self.marker_arrays = harness.collect_messages(MarkerArray, "detections_3d/markers")
        self._publishers = {
            topic: harness.create_publisher(RELIABLE if message_type is Image else BEST_EFFORT, topic, message_type)
            for topic, message_type in input_types.items()
        }
        self._publishers["detections"] = harness.create_publisher(RELIABLE, "detections", Detection2DArray)
        harness.wait_until_running(harness.start_node("locator", *ros_args, **parameters), "locator")
        wait_until(lambda: all(publisher.get_subscription_count() for publisher in self._publishers.values()))
        wait_until(lambda: self.locate_boxes([], timeout_s=1) and self.marker_arrays)

    def publish_inputs(self, **messages_by_topic):
        for topic, message in messages_by_topic.items():
            self._publishers[topic].publish(message)
        time.sleep(0.1)

    def create_next_header(self, offset_s=0.0):
        """Return a header whose stamp is `offset_s` after that of the next `locate_boxes` call."""
        return create_header(*divmod(round((self._next_stamp_sec + offset_s) * 1e9), 10**9))

    def locate_boxes(self, boxes, timeout_s=30, after_publish=None):
        """Publish `boxes` with track IDs from 7, and return their Detection3DArray, or None after `timeout_s`."""
        header = self.create_next_header()
        count = len(boxes)
        xyxy = np.reshape(boxes, (-1, 4)).astype(float)
        detections = Detections(xyxy, np.full(count, 0.5), np.zeros(count, int), ("cat",), np.arange(count) + 7)
        self._publishers["detections"].publish(create_detection_array(detections, header))
        if after_publish:
            after_publish()
        self._next_stamp_sec += 1
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            if matches := [result for result in self._results if result.header.stamp == header.stamp]:
                return matches[0]
            time.sleep(0.01)
        return None

    def get_rejection_advice(self, boxes=(BOX,)):
        """Assert that `boxes` get no position, and return the diagnostic advice."""
        start_index = len(self._harness.get_statuses("locator"))

        def get_new_statuses():
            return self._harness.get_statuses("locator")[start_index:]

        assert not self.locate_boxes(boxes).detections
        # One diagnostics period, with a margin.
        time.sleep(1.1)
        return wait_until(lambda: " ".join(status["advice"] for status in get_new_statuses()).strip())


def create_northbound_pose(message_type, header, y, frame_id="odom"):
    """Return the pose of a drone at x = 5 m and a height of 20 m, heading along y."""
    message = message_type(header=header)
    message.header.frame_id = frame_id
    pose = message.pose.pose if message_type is Odometry else message.pose
    pose.position.x, pose.position.y, pose.position.z = 5.0, y, 20.0
    pose.orientation.z = pose.orientation.w = 0.5**0.5
    return message


def test_depth_mode_publishes_positions_and_markers_or_diagnostic_advice(harness):
    input_types = {"camera_info": CameraInfo, "depth_info": CameraInfo, "depth": Image}
    locator = LocatorClient(harness, input_types, "--params-file", str(ROOT / "config/rgbd_locator.yaml"))
    assert f"No CameraInfo has been received on {harness.namespace}/camera_info" in locator.get_rejection_advice()
    locator.publish_inputs(camera_info=CameraInfo(**create_camera_info_fields()))

    depth_m = np.full((480, 640), 2, np.float32)
    depth_m[:, :420] = np.nan
    locator.publish_inputs(depth=create_depth_message(depth_m, locator.create_next_header()))
    # The locator must not use this later depth image.
    locator.publish_inputs(depth=create_depth_message(depth_m + 1, locator.create_next_header(0.033)))
    result = locator.locate_boxes([[10, 10, 90, 90], BOX])
    (detection,) = result.detections
    assert get_detection_label(detection) == ("cat", 0.5, "8")
    assert get_position(detection) == pytest.approx([0.4, 0, 2])
    assert result.header.frame_id == detection.header.frame_id == "cam_optical"
    marker_array = wait_until(lambda: [array for array in locator.marker_arrays if len(array.markers) > 1])[0]
    delete_marker, cube_marker, text_marker = marker_array.markers
    assert delete_marker.action == Marker.DELETEALL
    assert (cube_marker.pose.position.z, cube_marker.lifetime.sec) == (2, 1)
    assert text_marker.text == "cat #8"

    assert "0.967 s older than the image" in locator.get_rejection_advice()
    assert [marker.action for marker in locator.marker_arrays[-1].markers] == [Marker.DELETEALL]

    small_depth_mm = np.zeros((240, 320), np.uint16)
    small_depth_mm[95:145, 190:230] = 2000
    locator.publish_inputs(depth=create_depth_message(small_depth_mm, locator.create_next_header()))
    assert "depth is 320x240, but the image is 640x480" in locator.get_rejection_advice()
    locator.publish_inputs(
        depth_info=CameraInfo(**create_camera_info_fields("none", (320, 240), 250.0)),
        depth=create_depth_message(small_depth_mm, locator.create_next_header()),
    )
    assert get_position(locator.locate_boxes([BOX]).detections[0]) == pytest.approx([0.4, 0, 2])

    locator.publish_inputs(depth=create_depth_message(depth_m, locator.create_next_header()))
    assert "lies outside the 640x480" in locator.get_rejection_advice([[1000, 600, 1100, 700]])
    unregistered_depth = create_depth_message(depth_m, locator.create_next_header())
    unregistered_depth.header.frame_id = "depth_optical"
    locator.publish_inputs(depth=unregistered_depth)
    assert "so it is not registered" in locator.get_rejection_advice()


@pytest.mark.parametrize(("topic", "message_type"), [("pose", PoseStamped), ("odometry", Odometry)])
def test_ground_mode_interpolates_pose_at_image_stamp(harness, topic, message_type):
    ros_args = ("--params-file", str(ROOT / "config/drone_locator.yaml"))
    parameters = {"pose_source": topic, "mount_pitch_deg": 45, "mount_x_m": 1, "wait_s": 0.5}
    locator = LocatorClient(harness, {"camera_info": CameraInfo, topic: message_type}, *ros_args, **parameters)
    person_points = (create_standing_object((10, 130, 0)) - (5, 101, 20)) @ create_optical_rotation(0, 45, 90)
    person_box = project_to_box(person_points, "plumb_bob")

    # The drone flies at 20 m/s. The later pose arrives after the detections.
    earlier_pose = create_northbound_pose(message_type, locator.create_next_header(-0.15), 97.0)
    later_pose = create_northbound_pose(message_type, locator.create_next_header(0.075), 101.5)

    def publish_later_pose():
        time.sleep(0.05)
        locator.publish_inputs(**{topic: later_pose})

    locator.publish_inputs(camera_info=CameraInfo(**create_camera_info_fields("plumb_bob")), **{topic: earlier_pose})
    result = locator.locate_boxes([person_box], after_publish=publish_later_pose)
    assert result.header.frame_id == "odom"
    assert get_position(result.detections[0]) == pytest.approx([10, 130, 0], abs=0.2)

    advice = locator.get_rejection_advice([person_box])
    assert f"The nearest pose on {harness.namespace}/{topic} is 0.925 s older" in advice
    z_down_pose = create_northbound_pose(message_type, locator.create_next_header(), 100.0, "local_ned")
    locator.publish_inputs(**{topic: z_down_pose})
    assert "local_ned has z down" in locator.get_rejection_advice([person_box])


def test_ground_mode_with_fixed_pose_source_needs_no_pose_topic(harness):
    parameters = {"mode": "ground", "pose_source": "fixed", "world_frame": "yard", "mount_z_m": 4}
    locator = LocatorClient(harness, {"camera_info": CameraInfo}, **parameters)
    locator.publish_inputs(camera_info=CameraInfo(**create_camera_info_fields()))
    box_above_horizon = [300, 100, 340, 200]
    person_box = project_to_box((create_standing_object((15, -3, 0)) - (0, 0, 4)) @ create_optical_rotation(0, 0, 0))
    result = locator.locate_boxes([box_above_horizon, person_box])
    assert result.header.frame_id == "yard"
    assert [get_position(detection) for detection in result.detections] == [pytest.approx([15, -3, 0], abs=0.2)]
