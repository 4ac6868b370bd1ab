"""Read a video file as a frame source, with its display orientation applied."""

from __future__ import annotations

from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Iterator

import numpy as np

from edgeyolo_core.common.dependencies import is_installed
from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.imaging.image_header import MAX_PIXELS, has_image_signature, read_image_header
from edgeyolo_core.imaging.image_reader import map_file, orient_lazy_image
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.frames import DEFAULT_FRAME_RATE_HZ, Frame, FrameSource, create_unreadable_frame
from edgeyolo_core.streams.video.declared_size import read_declared_size
from edgeyolo_core.streams.video.decoder import MAX_CONSECUTIVE_CORRUPT_FRAMES, VideoDecoder
from edgeyolo_core.streams.video.opencv_decoder import OpenCvDecoder

_RATE_ESTIMATE_FRAME_COUNT = 6


def open_video_source(path: Path) -> FrameSource:
    """Open the video at `path`, with PyAV if it is installed and otherwise with OpenCV.

    A corrupt frame or a truncated end is yielded as a frame whose `read_image` raises `BadFrame`.

    Raises:
        UserError: No frame can be decoded, or the frames exceed the size limits.
    """
    with map_file(path) as content:
        # A stream of JPEGs, or an image with another suffix. Its header is checked against the size limits here.
        exif_orientation = read_image_header(content, str(path)).orientation if has_image_signature(content) else None
        size = len(content)
        declared_size = read_declared_size(content)
        is_avi = content[8:12] == b"AVI "
    truncation_message = None
    if size < declared_size:
        truncation_message = f"{path} is truncated: it has {size:,} of at least {declared_size:,} bytes. Copy it again."
    try:
        with closing(_open_decoder(path)) as decoder:
            timestamps_s = _read_first_timestamps(decoder, _RATE_ESTIMATE_FRAME_COUNT if is_avi else 1)
        if not timestamps_s:
            raise UserError(
                f"No frame of {path} can be decoded. It is corrupt, or its frames exceed {MAX_PIXELS:,} pixels."
            )
    except UserError as error:
        if truncation_message:
            raise UserError(truncation_message) from error
        raise
    rate_hz = decoder.rate_hz
    steps_s = np.diff([time_s for time_s in timestamps_s if time_s is not None])
    # An AVI may pad its timing with empty chunks, which inflate the frame rate in its header.
    if rate_hz and len(steps_s):
        rate_hz /= max(round(float(np.median(steps_s)) * rate_hz), 1)
    return FrameSource(
        "video", (path,), rate_hz, partial(_iterate_frames, path, rate_hz, exif_orientation, truncation_message)
    )


def _read_first_timestamps(decoder: VideoDecoder, max_count: int) -> list[float | None]:
    timestamps_s = []
    # A truncated end is reported later, when frame iteration reaches it.
    with suppress(BadFrame):
        first_frames = islice(decoder.decode_frames(), MAX_CONSECUTIVE_CORRUPT_FRAMES)
        for decoded in islice(filter(None, first_frames), max_count):
            timestamps_s.append(decoded.timestamp_s)
    return timestamps_s


def _open_decoder(path: Path) -> VideoDecoder:
    if not is_installed("av"):
        return OpenCvDecoder(path)
    from edgeyolo_core.streams.video.pyav_decoder import PyAvDecoder

    return PyAvDecoder(path)


def _iterate_frames(
    path: Path, rate_hz: float | None, exif_orientation: int | None, truncation_message: str | None
) -> Iterator[Frame]:
    index = 0
    error_message = truncation_message
    with closing(_open_decoder(path)) as decoder:
        clock = _PlaybackClock(1 / (rate_hz or DEFAULT_FRAME_RATE_HZ))
        try:
            for decoded in decoder.decode_frames():
                if decoded is None:
                    yield create_unreadable_frame(path.name, index, f"Frame {index} of {path} is corrupt.")
                else:
                    image = orient_lazy_image(decoded.image, exif_orientation or decoded.orientation)
                    time_s = clock.advance_to(decoded.timestamp_s)
                    read_lazy_image = partial(LazyImage.from_image, image)
                    yield Frame(path.name, index, image.decode_full_size, time_s, read_lazy_image=read_lazy_image)
                index += 1
        except BadFrame as error:
            error_message = truncation_message or str(error)
    if error_message:
        yield create_unreadable_frame(path.name, index, error_message)


class _PlaybackClock:
    """Seconds since the first frame. It advances by `period_s` where a timestamp is missing or does not increase."""

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._time_s = -period_s
        self._previous_s: float | None = None

    def advance_to(self, timestamp_s: float | None) -> float:
        """Return the playback time of the next frame, whose container timestamp is `timestamp_s`."""
        step_s = 0.0 if timestamp_s is None or self._previous_s is None else timestamp_s - self._previous_s
        self._time_s += step_s if step_s > 0 else self._period_s
        self._previous_s = timestamp_s
        return self._time_s
