from pathlib import Path

import numpy as np
import psutil
import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import Image

from fixtures.ros import create_frame, create_header, publish_until
from fixtures.spot_model import create_spot_image
from fixtures.waiting import wait_until


def test_annotator_starts_on_demand_never_blocks_detections_and_exits_with_node(harness):
    process = harness.start_detector()
    camera = harness.connect_camera()
    detector = psutil.Process(process.pid)
    assert detector.children() == []

    images = harness.collect_messages(Image, "detections/image")
    publish_until(lambda: images, camera, create_frame(1))
    assert images[0].header == create_header(1)
    # The annotator reuses its message, so no pixel, header or size of the previous frame may remain.
    for sec, shape in enumerate([create_spot_image().shape, (30, 50, 3), (50, 30, 3)], 20):
        dark_image = np.random.default_rng(sec).integers(0, 6, shape, np.uint8)
        frame = create_frame(sec, dark_image)
        publish_until(lambda frame=frame: images[-1].header == frame.header, camera, frame, period_s=0.05)
        assert images[-1] == frame

    # Suspension simulates a process that is blocked in a send. Wait until it is idle, so that it holds no DDS lock.
    harness.wait_for_status()
    (annotator,) = detector.children()
    annotator.suspend()
    assert [len(harness.detect_frame(camera, create_frame(sec)).detections) for sec in range(2, 8)] == [1] * 6

    annotator.kill()
    publish_until(lambda: images[-1].header == create_header(9), camera, create_frame(9))
    assert "Restarting the annotated image process" in process.read_output()

    (annotator,) = detector.children()
    process.kill()
    wait_until(lambda: not annotator.is_running() or annotator.status() == psutil.STATUS_ZOMBIE)


def test_detector_removes_shared_memory_segment_of_killed_annotator(harness):
    process = harness.start_detector()
    images = harness.collect_messages(Image, "detections/image")
    publish_until(lambda: images, harness.create_publisher())
    (annotator,) = psutil.Process(process.pid).children()
    # The process also maps the segments of its publishers. It holds the lock file of its own segment only.
    lock_paths = [
        Path(file.path) for file in annotator.open_files() if file.path.endswith("_el") and "port" not in file.path
    ]
    (segment_path,) = (path.with_name(path.name[: -len("_el")]) for path in lock_paths)
    assert segment_path.stat().st_size > 2**20

    annotator.suspend()
    process.terminate()
    assert process.wait(30) == 0
    assert not annotator.is_running()
    assert not segment_path.exists()
