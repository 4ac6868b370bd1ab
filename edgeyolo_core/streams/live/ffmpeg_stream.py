"""Receive a network stream with PyAV. One thread reads its packets, so that a decoding backlog can be measured."""

from __future__ import annotations

import errno
import ssl
import threading
import time
from collections import deque
from typing import Any

import av

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.streams.live.connection import (
    STOP_POLL_PERIOD_S,
    TIMEOUT_S,
    FrameReceiver,
    StreamError,
    create_connection_error,
    create_lost_connection_error,
    create_status_error,
)
from edgeyolo_core.streams.live.stream_decoder import ReceivedPacket, StreamDecoder
from edgeyolo_core.streams.live.urls import StreamUrl
from edgeyolo_core.streams.video.frame_converter import PYAV_VERSION

# By default FFmpeg would buffer up to 5 s to measure the stream.
_PROBING_OPTIONS = {"analyzeduration": "1", "fpsprobesize": "0"}
_UDP_BUFFER_BYTES = str(4 << 20)
# The session description names the codec, so probing can end at the first packet and not hold it for two more frames.
_RTSP_OPTIONS = {"allowed_media_types": "video", "probesize": "32"}
# No whitelist has "file", so no playlist or session description can open a local file.
_OPTIONS_BY_SCHEME = {
    # Over UDP, a lost packet costs every frame until the next key frame.
    "rtsp": {
        **_RTSP_OPTIONS,
        "protocol_whitelist": "tcp,udp,rtp",
        "rtsp_flags": "prefer_tcp",
        "buffer_size": _UDP_BUFFER_BYTES,
    },
    "rtsps": {**_RTSP_OPTIONS, "protocol_whitelist": "tcp,tls"},
    "rtmp": {"protocol_whitelist": "rtmp,tcp"},
    "udp": {"protocol_whitelist": "udp", "overrun_nonfatal": "1", "buffer_size": _UDP_BUFFER_BYTES},
    "tcp": {"protocol_whitelist": "tcp"},
}
# In these, FFmpeg finds the end of an H.264 or H.265 frame only when the next frame starts to arrive.
_UNDELIMITED_FORMATS = ("rtsp", "mpegts", "h264", "hevc")
_STATUS_CODES = {
    av.error.HTTPBadRequestError: 400,
    av.error.HTTPUnauthorizedError: 401,
    av.error.HTTPForbiddenError: 403,
    av.error.HTTPNotFoundError: 404,
}
# Time for the reading thread to end the session, since cameras allow only a few.
_CLOSE_TIMEOUT_S = 0.2


def receive_ffmpeg_frames(url: StreamUrl, receiver: FrameReceiver, file: Any = None) -> None:
    """Pass the frames at `url` to `receiver`. If given, `file` is its open response body.

    Raises:
        StreamError: The connection failed, or was lost.
        UserError: The codec cannot be decoded.
    """
    reader = _PacketReader(url, file)
    reader.start()
    decoder = None
    packets = reader.packets
    try:
        while not receiver.stop.is_set():
            # Read first: every packet precedes the error.
            error = reader.error
            reader.packet_queued.clear()
            if packets:
                decoder = decoder or StreamDecoder(url.name, reader.codec_name, reader.extradata, receiver)
                decoder.decode_next_packet(packets)
            elif error:
                raise error
            else:
                reader.packet_queued.wait(STOP_POLL_PERIOD_S)
    finally:
        # The error's traceback and this frame form a cycle, which would keep the decoder's buffers until a full garbage
        # collection.
        del decoder
        reader.stop.set()
        reader.join(_CLOSE_TIMEOUT_S)
        packets.clear()


class _PacketReader(threading.Thread):
    """Connects, and queues the video packets with their arrival times, until `stop` is set or there is an `error`."""

    def __init__(self, url: StreamUrl, file: Any) -> None:
        super().__init__(name="packet reader", daemon=True)
        self.stop = threading.Event()
        self.packets: deque[ReceivedPacket] = deque()
        self.packet_queued = threading.Event()
        self.error: Exception | None = None
        self.codec_name = ""
        self.extradata: bytes | None = None
        self._url = url
        self._file = file
        self._last_data_time_s = time.monotonic()

    def run(self) -> None:
        # PyAV's exceptions contain the URL, so none is chained to the error.
        is_connected = False
        try:
            with self._open_container() as container:
                is_connected = True
                self._queue_packets(container)
            self.error = create_lost_connection_error(self._url.name, None)
        except (av.FFmpegError, OSError) as error:
            self.error = self._translate_error(error, is_connected)
        except Exception as error:  # noqa: BLE001 - re-raised by receive_ffmpeg_frames()
            self.error = error

    def _open_container(self) -> Any:
        # An older PyAV rejects a title that is not UTF-8.
        arguments: dict[str, Any] = {"metadata_errors": "replace"} if PYAV_VERSION < 19 else {}
        if self._file:
            options = {**_PROBING_OPTIONS, "protocol_whitelist": "none"}
            return av.open(self._file, "r", container_options=options, **arguments)
        options = {**_PROBING_OPTIONS, **_OPTIONS_BY_SCHEME[self._url.scheme]}
        # An older PyAV's FFmpeg does not verify certificates. SSL_CERT_FILE selects this file.
        if self._url.scheme == "rtsps" and PYAV_VERSION >= 19 and (path := ssl.get_default_verify_paths().cafile):
            options["ca_file"] = path
        return av.open(self._url.format_url(), "r", container_options=options, timeout=TIMEOUT_S, **arguments)

    def _queue_packets(self, container: Any) -> None:
        if not container.streams.video:
            raise StreamError(f"{self._url.name} has no video stream.")
        stream = container.streams.video[0]
        if stream.codec_context is None:
            raise UserError(f"{self._url.name} has a video codec that PyAV cannot decode. Set the camera to H.264.")
        self.codec_name, self.extradata = stream.codec_context.name, stream.codec_context.extradata
        tick_s = float(stream.time_base)
        # The timestamps of a raw stream are generated from an assumed frame rate.
        has_timestamps = container.format.name not in ("h264", "hevc", "mjpeg", "mpjpeg", "m4v")
        is_delayed = container.format.name in _UNDELIMITED_FORMATS and self.codec_name in ("h264", "hevc")
        self._last_data_time_s = time.monotonic()
        for packet in container.demux(stream):
            if self.stop.is_set():
                return
            if packet.size:
                timestamp_s = None
                if has_timestamps and packet.pts is not None:
                    # From RTCP's sender report. An older PyAV does not expose it.
                    origin_us = getattr(container, "start_time_realtime", None) or 0
                    timestamp_s = origin_us / 1e6 + packet.pts * tick_s
                now_s = time.monotonic()
                # At a timeout, FFmpeg flushes the frame that it has held since the stream stalled, and reads on.
                if is_delayed and now_s - self._last_data_time_s >= TIMEOUT_S:
                    raise TimeoutError
                arrival_time_s = self._last_data_time_s if is_delayed else now_s
                self.packets.append(ReceivedPacket(packet, timestamp_s, arrival_time_s, now_s))
                self.packet_queued.set()
                self._last_data_time_s = now_s

    def _translate_error(self, error: Any, is_connected: bool) -> StreamError:
        name = self._url.name
        # PyAV interrupts FFmpeg at the timeout, which some demuxers report as invalid data.
        cause = TimeoutError() if time.monotonic() - self._last_data_time_s >= TIMEOUT_S else error
        if is_connected:
            return create_lost_connection_error(name, cause)
        if type(error) in _STATUS_CODES:
            return create_status_error(name, _STATUS_CODES[type(error)])
        if self._url.scheme == "udp" and isinstance(cause, (TimeoutError, av.error.InvalidDataError)):
            return StreamError(
                f"No MPEG-TS stream arrived at {name} within {TIMEOUT_S:g} s. Check that the sender uses this "
                "computer's address and that port. For RTP, use a GStreamer pipeline."
            )
        if isinstance(cause, av.error.InvalidDataError):
            return StreamError(f"{name} does not send a video stream that PyAV can read. Check the port and the path.")
        if isinstance(cause, TimeoutError):
            return create_connection_error(name, cause)
        if error.errno == errno.EIO and self._url.scheme == "rtsps":
            return StreamError(f"The TLS handshake with {name} failed. Set SSL_CERT_FILE to the camera's certificate.")
        if error.errno == errno.EIO or isinstance(error, EOFError):
            return StreamError(f"{name} closed the connection. Check the port, the path and the password.")
        return create_connection_error(name, cause)
