"""End-to-end tests of each launch file: from the camera node's image to detections, then shutdown on SIGINT."""

import array
import re

import cv2
import pytest
import yaml
from ament_index_python.packages import get_packages_with_prefixes
from geometry_msgs.msg import PoseStamped
from sensor_msgs.msg import CameraInfo, Image
from vision_msgs.msg import Detection2DArray, Detection3DArray

from edgeyolo_ros.nodes.common.detection_messages import get_box_xyxy, get_detection_label
from fixtures.paths import ROOT
from fixtures.scenes import create_camera_info_fields

pytestmark = pytest.mark.launch

SAMPLE_IMAGE_PATH = ROOT / "edgeyolo_core/media/astronaut.jpg"
IMAGE_SIDE = 768
FOCAL_LENGTH_PX = 2000.0
# The person in the sample image, annotated by hand.
PERSON_XYXY = [20, 15, 365, 512]


def start_launch(ros2, file_name, **arguments):
    return ros2.start_command(
        "launch", "edgeyolo_ros", file_name, *(f"{name}:={value}" for name, value in arguments.items())
    )


def start_camera(ros2, directory, topic, create_message):
    """Start a calibrated camera in /robot, and publish `create_message(header)` on `topic` for each of its frames."""
    # The padding is needed because a box truncated by the image border gets no ground position.
    cv2.imwrite(
        str(directory / "padded.png"),
        cv2.copyMakeBorder(cv2.imread(str(SAMPLE_IMAGE_PATH)), *[128] * 4, cv2.BORDER_CONSTANT),
    )
    fields = create_camera_info_fields("plumb_bob", (IMAGE_SIDE, IMAGE_SIDE), FOCAL_LENGTH_PX)
    matrices = {
        "camera_matrix": fields["k"],
        "projection_matrix": fields["p"],
        "rectification_matrix": [1, 0, 0, 0, 1, 0, 0, 0, 1],
        "distortion_coefficients": [0] * 5,
    }
    calibration = {
        "image_width": IMAGE_SIDE,
        "image_height": IMAGE_SIDE,
        **{key: {"data": data} for key, data in matrices.items()},
    }
    (directory / "calibration.yaml").write_text(yaml.safe_dump(calibration))
    publisher = ros2.node.create_publisher(type(create_message(CameraInfo().header)), topic, 10)
    ros2.node.create_subscription(
        CameraInfo, "/robot/front/camera_info", lambda info: publisher.publish(create_message(info.header)), 10
    )
    parameters = ("-p", "source:=padded.png", "-p", "calibration:=calibration.yaml", "-p", "rate_hz:=3")
    ros2.start_command(
        "run", "edgeyolo_ros", "camera", "--ros-args", "-r", "image:=/robot/front/image_raw", *parameters
    )


def get_position(detection):
    position = detection.results[0].pose.pose.position
    return [position.x, position.y, position.z]


def shut_down_and_list_nodes(launch_process):
    assert launch_process.send_sigint() == 0
    assert not re.findall("Traceback|process has died|failed to terminate", launch_process.read_output())
    return sorted(re.findall(r"\[(\w+)-\d\]: process has finished cleanly", launch_process.read_output()))


def test_detector_launch_detects_person_in_camera_image(ros2):
    launch_process = start_launch(ros2, "detector.launch.py", source=SAMPLE_IMAGE_PATH)
    detection = ros2.wait_for_detection(Detection2DArray, "/detections")
    assert get_detection_label(detection).class_name == "person"
    assert get_box_xyxy(detection) == pytest.approx(PERSON_XYXY, abs=60)
    assert shut_down_and_list_nodes(launch_process) == ["detector"]


def test_rgbd_launch_locates_tracked_person_at_measured_depth(ros2, tmp_path):
    def create_depth_image_at_2_m(header):
        depth = Image(header=header, width=IMAGE_SIDE, height=IMAGE_SIDE, encoding="16UC1", step=2 * IMAGE_SIDE)
        depth.data = array.array("B", (2000).to_bytes(2, "little") * IMAGE_SIDE * IMAGE_SIDE)
        return depth

    start_camera(ros2, tmp_path, "/robot/depth/image_raw", create_depth_image_at_2_m)
    launch_process = start_launch(
        ros2, "rgbd.launch.py", namespace="robot", image="front/image_raw", depth="depth/image_raw"
    )
    detection = ros2.wait_for_detection(Detection3DArray, "/robot/detections_3d")
    # The box center is 63 pixels left of the image center, and a pixel spans 1 mm at that depth.
    assert get_position(detection) == pytest.approx([-0.063, 0.007, 2.0], abs=0.04)
    # Only the installed rgbd_detector.yaml enables tracking.
    assert get_detection_label(detection).track_id.isdigit()
    assert shut_down_and_list_nodes(launch_process) == ["detector", "locator"]


def test_drone_launch_locates_person_on_ground_plane(ros2, tmp_path):
    def create_hover_pose(header):
        pose = PoseStamped()
        pose.header.stamp = header.stamp
        pose.header.frame_id = "map"
        pose.pose.orientation.w = 1.0
        pose.pose.position.x, pose.pose.position.y, pose.pose.position.z = 100.0, 50.0, 10.0
        return pose

    start_camera(ros2, tmp_path, "/robot/local_pose", create_hover_pose)
    topics = {"namespace": "robot", "image": "front/image_raw", "pose": "local_pose"}
    launch_process = start_launch(ros2, "drone.launch.py", pitch_deg=90, model="starter", **topics)
    detection = ros2.wait_for_detection(Detection3DArray, "/robot/detections_3d")
    # The image spans 3.8 m of ground.
    assert (detection.header.frame_id, get_position(detection)) == ("map", pytest.approx([100, 50, 0], abs=1))
    assert get_detection_label(detection).track_id.isdigit()
    assert shut_down_and_list_nodes(launch_process) == ["detector", "locator"]


def test_detector_launch_reports_missing_model_and_exits(ros2):
    launch_process = start_launch(ros2, "detector.launch.py", source=SAMPLE_IMAGE_PATH, model="absent.onnx")
    assert launch_process.wait() == 1
    assert "'absent.onnx' is neither a file nor a known name" in launch_process.read_output()


def test_drone_launch_requires_pitch_with_pose_topic(ros2):
    assert "pitch_deg:=90" in ros2.run_command(
        "launch", "edgeyolo_ros", "drone.launch.py", "pose:=pose", expected_status=1
    )


@pytest.mark.parametrize(
    ("file_name", "argument", "message"),
    [
        ("detector.launch.py", "tracks:=true", "no argument 'tracks'. Did you mean 'track'?"),
        ("detector.launch.py", "conf:=0.5", "no argument 'conf'. Did you mean 'score_threshold'?"),
        ("drone.launch.py", "tile:=320", "model:=edgeyolo-tiny-visdrone"),
    ],
)
def test_invalid_arguments_start_no_node(ros2, file_name, argument, message):
    output = ros2.run_command("launch", "edgeyolo_ros", file_name, argument, expected_status=1)
    assert message in output
    assert "process started" not in output


@pytest.mark.skipif("rviz2" in get_packages_with_prefixes(), reason="RViz is installed")
def test_rviz_argument_starts_no_node_without_rviz_installed(ros2):
    output = ros2.run_command("launch", "edgeyolo_ros", "detector.launch.py", "rviz:=true", expected_status=1)
    assert "ros-$ROS_DISTRO-rviz2" in output
    assert "process started" not in output
