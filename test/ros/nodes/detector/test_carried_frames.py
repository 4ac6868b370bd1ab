import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CompressedImage
from vision_msgs.msg import Detection2DArray

from edgeyolo_ros.nodes.common.image_messages import to_jpeg_message
from fixtures.moving_objects import create_moving_spot_frame, get_moving_spot_box
from fixtures.ros import create_header, publish_until, unpack_detection
from fixtures.waiting import wait_until


def create_message(index, sec=100):
    return to_jpeg_message(create_moving_spot_frame(index), create_header(sec, index * 40_000_000), 100)


def test_detector_publishes_and_marks_carried_frames(harness):
    keyframes = harness.collect_messages(Detection2DArray, "detections/keyframes")
    # JPEG's chroma subsampling lowers the score of the spot.
    harness.start_detector(detect_interval=3, image_transport="compressed", score_threshold=0.0001, max_detections=1)
    camera = harness.create_publisher(topic="image/compressed", message_type=CompressedImage)
    publish_until(lambda: keyframes and harness.results, camera, create_message(0, sec=1))

    results = [harness.detect_frame(camera, create_message(index)) for index in range(7)]
    for index, result in enumerate(results):
        (detection,) = result.detections
        assert detection.header == result.header
        assert unpack_detection(detection).xyxy == pytest.approx(get_moving_spot_box(index), abs=1)
        pose = detection.results[0].pose
        assert (pose.covariance.nonzero()[0].tolist(), pose.pose.orientation.w) == ([0, 7] if index % 3 else [], 1)
    wait_until(lambda: keyframes[-1].header == results[-1].header)
    assert [message.header for message in keyframes[-3:]] == [result.header for result in results[::3]]
    wait_until(lambda: any(int(status["carried"]) >= 4 for status in harness.get_statuses()))
