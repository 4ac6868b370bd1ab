"""The frame and frame source types that all sources produce."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator

import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.lazy_image import LazyImage

if TYPE_CHECKING:
    from edgeyolo_core.streams.live.capture import LiveCapture

DEFAULT_FRAME_RATE_HZ = 25.0


@dataclass(frozen=True)
class BagMessageInfo:
    """The header of an image message in a bag, with the time and topic at which it was recorded."""

    stamp_ns: int
    frame_id: str
    recorded_ns: int
    topic: str


@dataclass(frozen=True)
class Frame:
    """One frame of a source. Image decoding is deferred, so that another thread can do it."""

    source: str
    """The name of the file, device or stream, without credentials."""
    index: int | None
    """The zero-based index in a video, bag or live source. None for an image file."""
    read_image: Callable[[], np.ndarray]
    """Returns the uint8 BGR image, or raises `BadFrame`."""
    time_s: float | None = None
    """The capture time, if the source provides one. A live source's is on the clock of `time.monotonic()`."""
    bag_info: BagMessageInfo | None = None
    read_lazy_image: Callable[[], LazyImage] | None = None
    """For a bag or directory, returns the image with its size known. A bag's is decoded as in the detector node."""
    capture_time_s: float | None = None
    """For a live source, `time_s` as Unix time."""
    has_stream_time: bool = False
    """Whether `capture_time_s` is derived from the stream's timestamp. Otherwise it is the time of arrival."""

    @cached_property
    def image(self) -> np.ndarray:
        """The uint8 BGR image, which is decoded on first use. That may raise `BadFrame`."""
        return self.read_image()


@dataclass(frozen=True)
class FrameSource:
    """An opened image file, image directory, video, bag or live source."""

    source_type: str
    """One of "image", "directory", "video", "bag", and the live "webcam" and "stream"."""
    files: tuple[Path, ...]
    rate_hz: float | None
    iterate_frames: Callable[[], Iterator[Frame]]
    """Each call restarts at the first frame, or connects to a live source."""
    live: LiveCapture | None = None
    """For a live source, its status and an iteration that can be stopped."""

    def __iter__(self) -> Iterator[Frame]:
        return self.iterate_frames()

    @property
    def is_live(self) -> bool:
        """Whether frames arrive in real time, so that a slow consumer gets only the newest."""
        return self.live is not None

    @property
    def is_single_image(self) -> bool:
        """Whether the source was given as one image file."""
        return self.source_type == "image"


def create_unreadable_frame(source: str, index: int, error_message: str) -> Frame:
    """Return a placeholder for frame `index` of `source`, whose `read_image` raises `BadFrame(error_message)`."""

    def raise_bad_frame() -> np.ndarray:
        raise BadFrame(error_message)

    return Frame(source, index, raise_bad_frame)
