"""Video decoding with PyAV."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Iterator

import av
import numpy as np

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.imaging.image_header import MAX_PIXELS, check_image_size
from edgeyolo_core.streams.video.decoder import DecodedFrame, create_open_error, get_orientation
from edgeyolo_core.streams.video.frame_converter import PYAV_VERSION, FrameConverter, UnsupportedPixelFormat
from edgeyolo_core.streams.video.packet_continuity import PacketContinuity

_DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
# For smaller frames, passing them between threads costs more time than it saves.
_MIN_FRAME_THREADING_PIXELS = 500_000


class PyAvDecoder:
    """A `VideoDecoder` for the file at `path`. Raises `UserError` if it cannot be opened or exceeds the size limits."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with ExitStack() as stack:
            # A file object without a name, since FFmpeg could interpret a name as a URL or a file name pattern.
            named_file = stack.enter_context(open(path, "rb"))
            file = stack.enter_context(open(named_file.fileno(), "rb", closefd=False))
            try:
                self._container = stack.enter_context(_open_container(file))
            except (av.FFmpegError, OSError) as error:
                raise create_open_error(path) from error
            if not self._container.streams.video:
                raise UserError(f"{path} has no video stream. Specify an image, a video or a bag.")
            self._stream = self._container.streams.video[0]
            if (codec := self._stream.codec_context) is None:
                raise UserError(f"{path} has a video codec that PyAV cannot decode. Convert it to H.264.")
            if codec.width and codec.height:
                check_image_size(codec.width, codec.height, str(path))
            configure_decoder(codec, (codec.width, codec.height), use_frame_threads=True)
            self._resources = stack.pop_all()
        # A raw stream's average rate is a default, and an AVI's counts its empty chunks.
        rates = [float(rate) for rate in (self._stream.average_rate, self._stream.guessed_rate) if rate]
        self.rate_hz: float | None = min(rates, default=None)

    def close(self) -> None:
        """Close the container and its file."""
        self._resources.close()

    def decode_frames(self) -> Iterator[DecodedFrame | None]:
        """Yield each frame in display order, or None for a corrupt or lost one.

        Raises:
            BadFrame: The video ends before its declared length, or a frame exceeds the size limits.
            UserError: The pixel format cannot be converted to BGR.
        """
        orientation = None
        converter = FrameConverter(str(self._path))
        tick_s = float(self._stream.time_base)
        is_avi = self._container.format.name == "avi"
        for frame in self._decode_packets():
            if frame is None or frame.is_corrupt:
                yield None
                continue
            orientation = orientation or _read_orientation(frame)
            # An AVI stores no presentation times, and those that FFmpeg generates for B-frames are out of order.
            ticks = frame.dts if is_avi else frame.pts
            timestamp_s = None if ticks is None else ticks * tick_s
            try:
                image = converter.create_lazy_image(frame)
            except UnsupportedPixelFormat as error:
                raise UserError(str(error)) from error
            yield DecodedFrame(image, timestamp_s, orientation)

    def _decode_packets(self) -> Iterator[Any]:
        """Yield PyAV's frames, and None for each packet that is lost or cannot be decoded."""
        continuity = PacketContinuity(self._container, self._stream)
        problem = None
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                yield from [None] * continuity.count_packets_lost_before(packet)
                if packet.stream.index == self._stream.index:
                    yield from [None] if packet.is_corrupt else self._decode_packet(packet)
        except (av.FFmpegError, OSError) as error:
            problem = f"it cannot be read to its end ({error.strerror})"
        yield from self._decode_packet(None)
        if problem := problem or continuity.describe_missing_end():
            raise BadFrame(f"{self._path} is truncated or corrupt: {problem}. Copy it again.")

    def _decode_packet(self, packet: Any) -> list[Any]:
        """Return the frames that `packet` completes, or [None] on an error. A `packet` of None flushes the decoder."""
        try:
            return self._stream.codec_context.decode(packet)
        except av.FFmpegError:
            return [None]


def configure_decoder(codec: Any, size_wh: tuple[int, int], use_frame_threads: bool) -> None:
    """Set the size limit and threading of the unopened codec context `codec`, for frames of `size_wh`, or (0, 0)."""
    codec.options = dict(_DECODER_OPTIONS)
    is_small = 0 < size_wh[0] * size_wh[1] < _MIN_FRAME_THREADING_PIXELS
    codec.thread_type = "AUTO" if use_frame_threads and not is_small else "SLICE"


def _open_container(file: IO[bytes]) -> Any:
    # Without a protocol, a playlist or concat list can open neither the network nor another file.
    arguments: dict[str, Any] = {"container_options": {"protocol_whitelist": "none"}}
    # These limit the frames that FFmpeg decodes to probe the file. They crash an older PyAV if probing finds another
    # stream, which it never does in an MP4.
    if PYAV_VERSION >= 19 or os.pread(file.fileno(), 4, 4) == b"ftyp":
        arguments["options"] = dict(_DECODER_OPTIONS)
    if PYAV_VERSION < 19:
        arguments["metadata_errors"] = "replace"
    return av.open(file, "r", **arguments)


def _read_orientation(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return 1 if matrix is None else get_orientation(np.frombuffer(bytes(matrix), np.int32))
