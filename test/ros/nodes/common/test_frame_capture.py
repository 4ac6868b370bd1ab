import time
from functools import partial
from itertools import count

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.frames import FrameSource
from edgeyolo_core.streams.live.capture import LiveCapture
from edgeyolo_ros.nodes.common import frame_capture
from edgeyolo_ros.nodes.common.source_settings import SourceSettings
from fixtures.stream_servers import HttpServer
from fixtures.waiting import wait_until


def test_live_source_is_connected_only_while_enabled_and_stamped_with_capture_time(harness, monkeypatch):
    connections = []

    def receive_frames(receiver):
        capture_time_s = time.time() - 0.2
        connections.append((receiver.stop, capture_time_s))
        receiver.put_image(partial(LazyImage.from_image, np.zeros((4, 4, 3), np.uint8)), capture_time_s)
        receiver.stop.wait()

    live = LiveCapture("fake", receive_frames)
    source = FrameSource("stream", (), None, live.iterate_frames, live)
    monkeypatch.setattr(frame_capture, "open_source", lambda *_: source)
    (settings,) = SourceSettings(source="fake", loop=False).split_by_camera([""])
    frames = []
    capture = frame_capture.FrameCapture(harness.node, settings, "image", frames.append)
    capture.start()
    for frame_count in (1, 2):
        capture.enabled = True
        wait_until(lambda frame_count=frame_count: len(frames) == frame_count)
        disconnected, capture_time_s = connections[-1]
        stamp = frames[-1].header.stamp
        assert stamp.sec + stamp.nanosec / 1e9 == pytest.approx(capture_time_s, abs=0.05)
        capture.enabled = False
        assert disconnected.wait(30)
    assert (len(connections), capture.has_ended) == (2, False)
    capture.request_stop()
    assert capture.wait_until_stopped(30)


def test_snapshot_url_is_requested_for_each_frame(harness):
    gray_levels = count()

    def respond(handler):
        handler.send_headers({"Content-Type": "image/png"})
        handler.wfile.write(cv2.imencode(".png", np.full((4, 4, 3), next(gray_levels), np.uint8))[1].tobytes())

    frames = []
    with HttpServer(respond) as server:
        (settings,) = SourceSettings(source=f"{server.url}/snapshot.cgi").split_by_camera([""])
        capture = frame_capture.FrameCapture(harness.node, settings, "image", frames.append)
        capture.start()
        capture.enabled = True
        wait_until(lambda: len(frames) >= 2)
        capture.request_stop()
        assert capture.wait_until_stopped(30)
    first, second = (frame.image.decode_full_size()[0, 0, 0] for frame in frames[:2])
    assert second > first
