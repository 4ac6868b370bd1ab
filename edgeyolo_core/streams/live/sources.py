"""Open a URL, a CSI camera, a GStreamer pipeline or a webcam as a frame source, without connecting to it."""

from __future__ import annotations

from functools import partial

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.dependencies import format_install_hint, is_installed
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.streams.frames import FrameSource
from edgeyolo_core.streams.live.capture import LiveCapture
from edgeyolo_core.streams.live.connection import FrameReceiver, ReceiveFrames, StreamError
from edgeyolo_core.streams.live.gstreamer_pipeline import GStreamerPipeline
from edgeyolo_core.streams.live.pipeline_description import create_csi_pipeline
from edgeyolo_core.streams.live.urls import StreamUrl
from edgeyolo_core.streams.live.webcam import receive_webcam_frames

_FFMPEG_SCHEMES = ("rtsp", "rtsps", "rtmp", "udp", "tcp")


def open_webcam(device: int | str) -> FrameSource:
    """Return the webcam with the index or path `device`."""
    return _create_source("webcam", str(device), partial(receive_webcam_frames, device))


def open_pipeline(pipeline: str, name: str | None = None) -> FrameSource:
    """Return the GStreamer `pipeline`, called `name` if given. Raise `UserError` if it cannot be constructed."""
    name = name or " ".join(redact_credentials(pipeline).split())
    return _create_source("stream", name, GStreamerPipeline(pipeline, name).receive_frames)


def open_stream(address: str) -> FrameSource:
    """Return the stream at the URL `address`, other than HTTP. Raise `UserError` if it is invalid or unsupported."""
    name = redact_credentials(address)
    scheme = address.partition(":")[0].lower()
    if scheme == "csi":
        return open_pipeline(create_csi_pipeline(address), name)
    if scheme not in _FFMPEG_SCHEMES:
        raise UserError(
            f"{name} has the unsupported scheme {scheme}. Use {', '.join(_FFMPEG_SCHEMES)}, http, https or csi, a "
            "path, or a GStreamer pipeline."
        )
    url = StreamUrl.parse(address)
    if not is_installed("av"):
        raise UserError(f"{name} needs PyAV, which is not installed. {format_install_hint('video')}")
    from edgeyolo_core.streams.live.ffmpeg_stream import receive_ffmpeg_frames

    return _create_source("stream", name, partial(receive_ffmpeg_frames, url))


def open_http_stream(url: StreamUrl, first_error: StreamError | None) -> FrameSource:
    """Return the stream at `url`. `first_error` is the result of a request just made, which is not repeated."""
    from edgeyolo_core.streams.live.http_stream import receive_http_frames

    errors = [first_error] if first_error else []

    def receive_frames(receiver: FrameReceiver) -> None:
        if errors:
            raise errors.pop()
        receive_http_frames(url, receiver)

    return _create_source("stream", url.name, receive_frames)


def _create_source(source_type: str, name: str, receive_frames: ReceiveFrames) -> FrameSource:
    capture = LiveCapture(name, receive_frames)
    return FrameSource(source_type, (), None, capture.iterate_frames, capture)
