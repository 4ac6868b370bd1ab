import threading
import time

import numpy as np
import pytest

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.live.capture import LiveCapture
from edgeyolo_core.streams.live.capture_clock import CaptureClock
from edgeyolo_core.streams.live.connection import StreamError
from edgeyolo_core.streams.sources import open_source
from fixtures.waiting import wait_until


def read_black_image():
    return LazyImage.from_image(np.zeros((4, 4, 3), np.uint8))


def test_slow_consumer_gets_newest_frame_and_dropped_frames_are_not_read():
    first_is_taken = threading.Event()

    def receive_frames(receiver):
        receiver.put_image(read_black_image, None)
        first_is_taken.wait()
        for read_image in (pytest.fail, pytest.fail, read_black_image):
            receiver.put_image(read_image, None)

    capture = LiveCapture("camera", receive_frames)
    frames = capture.iterate_frames()
    assert next(frames).index == 0
    first_is_taken.set()
    wait_until(lambda: capture.get_status().received_count == 4)
    assert [(frame.index, frame.image.shape) for frame in frames] == [(3, (4, 4, 3))]
    assert capture.get_status().dropped_count == 2


def test_first_connection_is_retried_only_on_request(caplog):
    errors = [StreamError("Off.")] * 3

    def receive_frames(receiver):
        if errors:
            raise errors.pop()
        receiver.put_image(read_black_image, None)

    capture = LiveCapture("camera", receive_frames)
    with pytest.raises(StreamError, match="Off"):
        next(capture.iterate_frames())
    assert len(list(capture.iterate_frames(retry_first_connection=True))) == 1
    assert (caplog.text.count("Off. Reconnecting."), capture.get_status().reconnect_count) == (1, 0)


def test_stop_ends_iteration_while_connection_is_blocked():
    stop, unblock = threading.Event(), threading.Event()
    capture = LiveCapture("camera", lambda _: (stop.set(), unblock.wait()))
    assert list(capture.iterate_frames(stop)) == []
    unblock.set()


@pytest.mark.parametrize(
    ("clock_error_s", "expected_delays_s"),
    [
        (0, [0.1, 0.3, 0.12]),
        (-1.7e9, [0, 0.2, 0.02]),
        (3600, [0, 0.2, 0.02]),
    ],
    ids=["synchronized", "1970", "wrong time zone"],
)
def test_capture_clock_uses_absolute_time_only_if_plausible(clock_error_s, expected_delays_s):
    clock = CaptureClock()
    delays_s = [
        clock.estimate_delay(1.7e9 + capture_s + clock_error_s, capture_s + delay_s, 1.7e9)
        for capture_s, delay_s in enumerate([0.1, 0.3, 0.12])
    ]
    assert delays_s == pytest.approx(expected_delays_s, abs=1e-5)


def test_capture_clock_follows_drift_and_restart():
    clock = CaptureClock()
    assert max(clock.estimate_delay(time_s * 0.9999, time_s, 1.7e9) for time_s in range(10_000)) < 0.001
    assert clock.estimate_delay(0, 10_000, 1.7e9) == 0


def test_webcam_is_reopened_after_it_stops(monkeypatch):
    class TwoFrameCapture:
        def __init__(self, _):
            self._images = [np.zeros((4, 4, 3), np.uint8)] * 2

        def read(self):
            return (True, self._images.pop()) if self._images else (False, None)

        def get(self, _):
            return (time.monotonic() - 0.5) * 1000

        def release(self):
            pass

    monkeypatch.setattr("cv2.VideoCapture", TwoFrameCapture)
    source = open_source("/dev/null")
    frame = next(frame for frame in source if frame.index >= 2)
    assert time.time() - frame.capture_time_s >= 0.49
    assert "has stopped delivering frames" in source.live.get_status().last_error
