import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import CompressedImage
from vision_msgs.msg import Detection2DArray

from fixtures.ros import ERROR_LEVEL, create_frame, publish_until, unpack_detection
from fixtures.spot_model import BLUE, RED, create_spot_image


def test_each_camera_has_own_mask_and_other_aspect_ratio_is_reported(harness, tmp_path):
    mask = np.full((180, 320), 255, np.uint8)
    mask[:, :120] = 0
    cv2.imwrite(str(tmp_path / "front.png"), mask)
    masks = f'["{tmp_path}/front.png", "0.6,0,1,1"]'
    options = {"model": harness.model, "backend": "onnxruntime", "threads": 1, "jpeg_quality": 100}
    process = harness.start_node("detector", cameras="[front, rear]", mask=masks, **options)
    cameras = {name: harness.create_publisher(topic=f"{name}/image") for name in ("front", "rear")}
    results = {name: harness.collect_messages(Detection2DArray, f"{name}/detections") for name in cameras}
    jpegs = harness.collect_messages(CompressedImage, "front/detections/image/compressed")
    frame = create_frame(1, create_spot_image(spots=[(10, 22, RED), (70, 22, BLUE)]))
    publish_until(lambda: results["rear"], cameras["rear"], frame)
    publish_until(lambda: results["front"] and jpegs, cameras["front"], frame)
    assert [unpack_detection(item).class_name for item in results["front"][0].detections] == ["blue"]
    assert [unpack_detection(item).class_name for item in results["rear"][0].detections] == ["red"]
    is_hatched = cv2.imdecode(np.array(jpegs[0].data, np.uint8), cv2.IMREAD_COLOR)[:100, :, 2] > 100
    assert is_hatched[:, :230].mean() > 0.05
    assert not is_hatched[:, 250:].any()

    def get_error_states():
        return [status["state"] for status in harness.get_statuses("detector: front") if status["level"] == ERROR_LEVEL]

    publish_until(get_error_states, cameras["front"], create_frame(2, create_spot_image((640, 480))))
    assert get_error_states()[0] == "bad frames"
    assert {result.header.stamp.sec for result in results["front"]} == {1}
    assert "front.png excludes 37.5% of the frame" in process.read_output()
    assert "front.png is 320x180, but the frame is 640x480, which has another aspect ratio" in process.read_output()
