"""Receive the frames of a V4L2 camera through OpenCV."""

from __future__ import annotations

import os
import time
from functools import partial

import cv2

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.live.connection import FrameReceiver, StreamError


def receive_webcam_frames(device: int | str, receiver: FrameReceiver) -> None:
    """Pass the frames of the webcam with the index or path `device` to `receiver`. Raise `StreamError` if it fails."""
    # Checked first, since OpenCV would print warnings at each attempt.
    if not os.path.exists(f"/dev/video{device}" if isinstance(device, int) else device):
        raise StreamError(f"The webcam {device} cannot be opened. Check that it is connected.")
    problem = "cannot be opened"
    # A link in /dev/v4l/by-id may point to another device after the camera is plugged in again.
    capture = cv2.VideoCapture(device if isinstance(device, int) else os.path.realpath(device))
    try:
        while (image := capture.read()[1]) is not None:
            if receiver.stop.is_set():
                return
            # V4L2 stamps each buffer with the monotonic clock.
            buffer_time_s = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            timestamp_s = buffer_time_s + time.time() - time.monotonic() if buffer_time_s > 0 else None
            receiver.put_image(partial(LazyImage.from_image, image), timestamp_s)
            problem = "has stopped delivering frames"
    finally:
        capture.release()
    raise StreamError(f"The webcam {device} {problem}. Check that it is connected, not in use, and readable by you.")
