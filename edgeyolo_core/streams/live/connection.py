"""The interface between a live source's capture thread and the protocol that it runs."""

from __future__ import annotations

import socket
import threading
from http import HTTPStatus
from typing import Callable, Protocol

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.imaging.lazy_image import LazyImage

# For connecting, and for the silence after which a connection counts as lost.
TIMEOUT_S = 5.0
STOP_POLL_PERIOD_S = 0.05


class StreamError(UserError):
    """A connection failed or was lost, and another attempt may succeed. The message has no credentials."""


class AuthenticationError(StreamError):
    """The server rejected the user name or password."""


class FrameReceiver(Protocol):
    """Takes the frames of one connection, which must end soon after `stop` is set."""

    stop: threading.Event

    def put_image(
        self, read_image: Callable[[], LazyImage], timestamp_s: float | None, arrival_time_s: float | None = None
    ) -> None:
        """Replace the newest frame, without blocking.

        Args:
            read_image: Returns the image or raises `BadFrame`, on any thread. It is not called for a dropped frame.
            timestamp_s: The stream's timestamp, as Unix time if possible.
            arrival_time_s: The value of `time.monotonic()` when the frame arrived. The default is now.
        """

    def count_dropped_frames(self, frame_count: int) -> None:
        """Count frames that were received but not decoded."""

    def report_problem(self, message: str) -> None:
        """Log why an open connection gives no frames, and show it in the status."""


# Connects and receives until `stop` is set or a finite source ends. Raises `StreamError` if the connection fails.
ReceiveFrames = Callable[[FrameReceiver], None]


def create_status_error(name: str, status_code: int) -> StreamError:
    """Return the error for the HTTP or RTSP `status_code` with which the source `name` answered."""
    if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        example = f"{name.partition(':')[0]}://USER:PASSWORD@HOST/PATH"
        return AuthenticationError(
            f"{name} rejected the user name or password (status {status_code}). Give them as in {example}."
        )
    if status_code == HTTPStatus.NOT_FOUND:
        return StreamError(f"{name} was not found on the server (status 404). Check the path.")
    return StreamError(f"{name} answered with status {status_code}. Check the path, and the server's log.")


def create_connection_error(name: str, cause: object) -> StreamError:
    """Return the error for a failed attempt to connect to the source `name`, from the exception `cause`."""
    return StreamError(
        f"Cannot connect to {name}: {_describe_cause(cause)}. Check the host and port, and that the camera is on."
    )


def create_lost_connection_error(name: str, cause: Exception | None) -> StreamError:
    """Return the error for a connection to the source `name` that ended, with the exception `cause` if any."""
    return StreamError(f"The connection to {name} was lost: {_describe_cause(cause)}.")


def _describe_cause(cause: object) -> str:
    if isinstance(cause, (TimeoutError, socket.timeout)):
        return f"no data arrived for {TIMEOUT_S:g} s"
    # Unlike the text of PyAV's exceptions, `strerror` does not contain the URL.
    return str(getattr(cause, "strerror", None) or cause or "the stream ended")
