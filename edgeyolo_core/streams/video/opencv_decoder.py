"""Video decoding with OpenCV, for a machine without PyAV."""

from __future__ import annotations

import logging
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

import cv2
import numpy as np

from edgeyolo_core.common.dependencies import format_install_hint
from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.imaging.image_header import ByteBuffer, check_image_size
from edgeyolo_core.imaging.image_reader import map_file
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.video.declared_size import iterate_mp4_boxes
from edgeyolo_core.streams.video.decoder import (
    MAX_CONSECUTIVE_CORRUPT_FRAMES,
    UNKNOWN_AVI_FRAME_COUNT,
    DecodedFrame,
    create_open_error,
    get_orientation,
)

log = logging.getLogger(__name__)

_OPTIONS_VARIABLE = "OPENCV_FFMPEG_CAPTURE_OPTIONS"
_OPTIONS_LOCK = threading.Lock()
# The demuxers that read only their own file. Playlists and concat lists open others, and `tty` plays text as video.
_DEMUXERS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,nut,dv,rm,ivf,obu,h263,h264,hevc,m4v,mjpeg,mpjpeg,"
    "yuv4mpegpipe,gif,apng,jpeg_pipe,png_pipe,bmp_pipe,tiff_pipe,webp_pipe,ppm_pipe,pgm_pipe"
)
# The containers that store their frame count. For the others OpenCV estimates it from the duration.
_COUNTED_CONTAINERS = (".mp4", ".m4v", ".mov", ".avi")
_ESTIMATE_TOLERANCE_FRAMES = 5
# The last frames, which a decoder buffers for reordering, may have no timestamp.
_MAX_UNTIMED_FRAMES = 5
# An MP4 track header ends with its display matrix, width and height.
_TRACK_HEADER_END_BYTES = 44


class OpenCvDecoder:
    """A `VideoDecoder` for the file at `path`. Raises `UserError` if it cannot be opened or exceeds the size limits."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with map_file(path) as content:
            self._orientation = _read_track_orientation(content, str(path))
        self._capture = _open_capture(path)
        if not self._capture.isOpened():
            raise create_open_error(path, f"PyAV reads more formats than OpenCV. {format_install_hint('video')}")
        width, height = (int(self._capture.get(key)) for key in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT))
        if width > 0 and height > 0:
            check_image_size(width, height, str(path))
        if self._orientation == 1 and hasattr(cv2, "CAP_PROP_ORIENTATION_META"):
            self._orientation = {90: 6, 180: 3, 270: 8}.get(int(self._capture.get(cv2.CAP_PROP_ORIENTATION_META)), 1)
        self.rate_hz: float | None = max(self._capture.get(cv2.CAP_PROP_FPS), 0) or None

    def close(self) -> None:
        """Release the OpenCV capture."""
        self._capture.release()

    def decode_frames(self) -> Iterator[DecodedFrame | None]:
        """Yield each frame in display order, or None for a corrupt one.

        Raises:
            BadFrame: An AVI has fewer frames than its header lists. For other containers this is a warning.
            UserError: No frame can be decoded.
        """
        frame_count = failure_count = 0
        end_s = max_step_s = 0.0
        # A corrupt frame is indistinguishable from the end of the file until a later frame is read.
        while failure_count < MAX_CONSECUTIVE_CORRUPT_FRAMES:
            image = self._capture.read()[1]
            if image is None:
                failure_count += 1
                continue
            yield from [None] * failure_count
            timestamp_s = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            max_step_s = max(max_step_s, timestamp_s - end_s)
            end_s = max(end_s, timestamp_s)
            yield DecodedFrame(LazyImage.from_image(image), timestamp_s, self._orientation)
            frame_count += failure_count + 1
            failure_count = 0
        if not frame_count:
            fourcc = (int(self._capture.get(cv2.CAP_PROP_FOURCC)) & 0xFFFFFFFF).to_bytes(4, "little").decode("latin-1")
            codec = f"codec, {fourcc}" if fourcc.isalnum() else "codec"
            raise UserError(
                f"OpenCV decodes no frame of {self._path}. It may lack the {codec}; PyAV has more. "
                f"{format_install_hint('video')}"
            )
        self._check_frame_count(frame_count, end_s + _MAX_UNTIMED_FRAMES * max_step_s)

    def _check_frame_count(self, frame_count: int, end_s: float) -> None:
        listed_count = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        # An AVI's count includes its empty chunks, but then its timestamps still reach the end.
        reached_count = max(frame_count, end_s * (self.rate_hz or 0))
        if self._path.suffix.lower() == ".avi" and reached_count < listed_count < UNKNOWN_AVI_FRAME_COUNT:
            raise BadFrame(f"{self._path} is corrupt: it has {frame_count} of its {listed_count} frames.")
        tolerance = 0 if self._path.suffix.lower() in _COUNTED_CONTAINERS else _ESTIMATE_TOLERANCE_FRAMES
        if frame_count + tolerance < listed_count:
            log.warning(
                "OpenCV read %d frames of %s and expected %d. That is normal with an edit list, a variable frame rate "
                "or a longer audio track; otherwise frames were lost. PyAV distinguishes these cases. %s",
                frame_count,
                self._path,
                listed_count,
                format_install_hint("video"),
            )


def _read_track_orientation(content: ByteBuffer, name: str) -> int:
    """Return an MP4's orientation, which OpenCV 4.2 does not report. Reject a track that exceeds the size limits."""
    spans = [(0, len(content))]
    for expected_type in (b"moov", b"trak", b"tkhd"):
        boxes = [box for span in spans for box in iterate_mp4_boxes(content, *span)]
        spans = [(start, end) for box_type, start, end in boxes if box_type == expected_type and end <= len(content)]
    for start, end in spans:
        if end - start >= _TRACK_HEADER_END_BYTES:
            fields = np.frombuffer(content[end - _TRACK_HEADER_END_BYTES : end], ">i4")
            width, height = (fields[9:].view(">u4") >> 16).tolist()
            # An audio track has no size.
            if width and height:
                check_image_size(width, height, name)
                return get_orientation(fields[:9])
    return 1


def _open_capture(path: Path) -> cv2.VideoCapture:
    # Where FFmpeg rejects a file, OpenCV would fall back to reading it as an image sequence, of any size.
    backend = cv2.CAP_FFMPEG if cv2.CAP_FFMPEG in cv2.videoio_registry.getStreamBackends() else cv2.CAP_ANY
    # Open by descriptor: OpenCV crashes on a name that is not UTF-8, and FFmpeg treats "%d" as a file name pattern.
    with open(path, "rb") as file, _restrict_demuxers():
        capture = cv2.VideoCapture(f"/proc/self/fd/{file.fileno()}", backend)
    # The caller applies the orientation, so that every OpenCV version gives the same result.
    if hasattr(cv2, "CAP_PROP_ORIENTATION_AUTO"):
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
    return capture


@contextmanager
def _restrict_demuxers() -> Iterator[None]:
    """Allow only `_DEMUXERS` within the block. OpenCV reads FFmpeg's options only from the environment."""
    with _OPTIONS_LOCK:
        previous = os.environ.get(_OPTIONS_VARIABLE)
        os.environ[_OPTIONS_VARIABLE] = "|".join(filter(None, (previous, f"format_whitelist;{_DEMUXERS}")))
        try:
            yield
        finally:
            if previous is None:
                del os.environ[_OPTIONS_VARIABLE]
            else:
                os.environ[_OPTIONS_VARIABLE] = previous
