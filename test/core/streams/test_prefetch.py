import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import pytest

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams import prefetch
from edgeyolo_core.streams.frames import Frame, create_unreadable_frame
from edgeyolo_core.streams.sources import open_source


@pytest.fixture(autouse=True)
def _report_eight_cores(monkeypatch):
    monkeypatch.setattr(cv2, "getNumberOfCPUs", lambda: 8)


def create_image(value, delay_s=0.0):
    time.sleep(delay_s)
    return np.full((10, 10, 3), value, np.uint8)


def test_prefetch_images_keeps_order_and_raises_bad_frame_only_for_its_frame():
    frames = [Frame("a", index, partial(create_image, index, 0.002 * (9 - index))) for index in range(9)]
    frames[0], frames[4] = (create_unreadable_frame("a", index, f"Frame {index} is corrupt.") for index in (0, 4))
    actual = list(prefetch.prefetch_images(frames))
    assert [frame.index for frame in actual] == list(range(9))
    for frame in actual:
        if frame.index in (0, 4):
            with pytest.raises(BadFrame, match=f"Frame {frame.index} is corrupt"):
                frame.read_image()
        else:
            assert (frame.read_image() == frame.index).all()


@pytest.mark.parametrize(("max_pixels", "expected_count"), [(9_999, 0), (30_000, 2), (10**6, 4)])
def test_prefetch_images_limits_read_ahead_of_large_images_after_small_one(
    tmp_path, monkeypatch, max_pixels, expected_count
):
    for index in range(12):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.zeros((100, 100, 3) if index else (1, 1, 3), np.uint8))
    submitted = []
    submit = ThreadPoolExecutor.submit

    def record_submission(pool, function):
        submitted.append(function)
        return submit(pool, function)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", record_submission)
    monkeypatch.setattr(prefetch, "_MAX_PENDING_PIXELS", max_pixels)
    frames = prefetch.prefetch_images(open_source(str(tmp_path)).iterate_frames())
    assert max(len(submitted) - yielded_count for yielded_count, _ in enumerate(frames, 1)) == expected_count


def test_prefetch_images_runs_stateful_conversion_in_order_on_calling_thread():
    calls = []

    def read_lazy_image(index):
        calls.append((index, threading.current_thread()))
        return LazyImage.from_image(create_image(index))

    frames = [Frame("a", index, None, read_lazy_image=partial(read_lazy_image, index)) for index in range(6)]
    assert [frame.read_image()[0, 0, 0] for frame in prefetch.prefetch_images(frames)] == list(range(6))
    assert calls == [(index, threading.current_thread()) for index in range(6)]
