import json
import shutil
import uuid

import pytest

pytest.importorskip("rclpy")

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import QoSDurabilityPolicy, QoSProfile
from std_msgs.msg import Header
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import MarkerArray

from edgeyolo_core.ros_messages.detection_cdr import DetectionLabel
from edgeyolo_core.survey.object_map import MapSettings
from edgeyolo_ros.nodes.common.detection_messages import get_detection_label
from edgeyolo_ros.nodes.locator import object_map_publisher
from fixtures.ground_scenes import create_frame
from fixtures.locator_messages import get_position
from fixtures.ros import create_header
from fixtures.waiting import wait_until


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setattr(object_map_publisher, "_PUBLISH_PERIOD_S", 0.02)
    monkeypatch.setattr(object_map_publisher, "_WRITE_PERIOD_S", 0.02)
    context = rclpy.Context()
    context.init(args=[])
    node = rclpy.create_node("locator", namespace=f"/t{uuid.uuid4().hex[:8]}", context=context)
    executor = SingleThreadedExecutor(context=context)
    executor.add_node(node)
    yield node
    executor.shutdown()
    node.destroy_node()
    context.try_shutdown()


def spin_until(node, predicate):
    return wait_until(lambda: node.executor.spin_once(timeout_sec=0.01) or predicate())


def add_frames(publisher, xy, start_s=1):
    for sec in range(start_s, start_s + 3):
        frame = create_frame(sec, (0, 0), xy)
        labels = [DetectionLabel("car", 0.75, "")] * len(xy)
        header = Header(stamp=create_header(sec).stamp, frame_id="map")
        publisher.add_frame(header, labels, frame.xyxy, frame.camera, frame.ground)


def test_late_subscriber_receives_objects_and_markers(node):
    publisher = object_map_publisher.ObjectMapPublisher(node, MapSettings())
    add_frames(publisher, [(3, 4)])
    node.executor.spin_once(timeout_sec=1)
    arrays, marker_arrays = [], []
    qos = QoSProfile(depth=1, durability=QoSDurabilityPolicy.TRANSIENT_LOCAL)
    node.create_subscription(Detection3DArray, "objects", arrays.append, qos)
    node.create_subscription(MarkerArray, "objects/markers", marker_arrays.append, 1)
    spin_until(node, lambda: arrays and marker_arrays)
    (detection,) = arrays[0].detections
    assert arrays[0].header.frame_id == "map"
    assert get_detection_label(detection) == ("car", 0.75, "1")
    assert get_position(detection) == pytest.approx([3, 4, 0])
    assert detection.results[0].pose.covariance[0] == pytest.approx(1.01)
    assert marker_arrays[0].markers[-1].text == "car #1"


def test_map_file_is_written_while_running_and_recovers_from_write_error(node, tmp_path):
    path = tmp_path / "site/map.geojson"
    publisher = object_map_publisher.ObjectMapPublisher(node, MapSettings(map_file=str(path)))
    add_frames(publisher, [(3, 4)])
    spin_until(node, path.exists)
    shutil.rmtree(path.parent)
    path.parent.touch()
    add_frames(publisher, [(3, 4), (-9, 0)], start_s=4)
    assert "Cannot write" in spin_until(node, lambda: publisher.error)
    path.parent.unlink()
    spin_until(node, lambda: not publisher.error)
    assert len(json.loads(path.read_text())["features"]) == 2
    publisher.close()


def test_map_takes_every_third_frame_at_30_hz(node, tmp_path):
    path = tmp_path / "map.geojson"
    publisher = object_map_publisher.ObjectMapPublisher(node, MapSettings(map_file=str(path)))
    for index in range(60):
        frame = create_frame(1 + index / 30, (0, 0), [(3, 4)])
        header = Header(frame_id="map")
        header.stamp.sec, header.stamp.nanosec = divmod(10**9 + index * 10**9 // 30, 10**9)
        publisher.add_frame(header, [DetectionLabel("car", 0.75, "")], frame.xyxy, frame.camera, frame.ground)
    publisher.close()
    (feature,) = json.loads(path.read_text())["features"]
    assert feature["properties"]["observations"] == 20
