"""Decodes frames on several threads, ahead of their consumer."""

from __future__ import annotations

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from typing import Callable, Generator, Iterable, NamedTuple

import cv2
import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.streams.frames import Frame

_MAX_THREADS = 4
# 300 MB, including the image that the consumer holds. Images above 20 megapixels are decoded on fewer threads.
_MAX_PENDING_PIXELS = 100_000_000


class _PendingFrame(NamedTuple):
    frame: Frame
    image: Future[np.ndarray]
    pixel_count: int

    def wait_until_decoded(self) -> Frame:
        """Return the frame, whose `read_image` then returns or raises without delay."""
        wait([self.image])
        return replace(self.frame, read_image=self.image.result, read_lazy_image=None)


def prefetch_images(frames: Iterable[Frame]) -> Generator[Frame, None, None]:
    """Yield `frames` in order, each with a `read_image` whose image is decoded at full size on another thread.

    An exception from the iteration of `frames` discards the few frames that were read ahead.
    """
    thread_count = min(cv2.getNumberOfCPUs(), _MAX_THREADS)
    pending: deque[_PendingFrame] = deque()
    with ThreadPoolExecutor(thread_count, "decode") as pool:
        for frame in frames:
            decode, pixel_count = _prepare_decoding(frame)
            while pending and pixel_count + sum(item.pixel_count for item in pending) > _MAX_PENDING_PIXELS:
                yield pending.popleft().wait_until_decoded()
            pending.append(_PendingFrame(frame, pool.submit(decode), pixel_count))
            if len(pending) > thread_count:
                yield pending.popleft().wait_until_decoded()
        while pending:
            yield pending.popleft().wait_until_decoded()


def _prepare_decoding(frame: Frame) -> tuple[Callable[[], np.ndarray], int]:
    """Return a thread-safe function that decodes `frame`, and its pixel count, or 0 for a video or unreadable frame."""
    # The scale of a bag's 16-bit image depends on the previous images. `read_lazy_image` applies it now, in order.
    if frame.read_lazy_image:
        # `read_image` raises the same error later.
        with suppress(BadFrame):
            image = frame.read_lazy_image()
            return image.decode_full_size, math.prod(image.size_wh)
    return frame.read_image, 0
