"""Capture a live source on a thread that keeps only the newest frame, and reconnects."""

from __future__ import annotations

import logging
import math
import threading
import time
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Callable, Generator

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.frames import Frame
from edgeyolo_core.streams.live.capture_clock import CaptureClock
from edgeyolo_core.streams.live.connection import STOP_POLL_PERIOD_S, AuthenticationError, ReceiveFrames, StreamError

log = logging.getLogger(__name__)

_MIN_RETRY_DELAY_S = 0.1
# With a key frame every 2 s, frames resume within 3 s of a server's restart.
_MAX_RETRY_DELAY_S = 0.5
# A shorter connection does not reset the delay.
_MIN_STABLE_CONNECTION_S = 1.0
# Cameras lock an account after several failed logins in quick succession.
_AUTHENTICATION_RETRY_DELAY_S = 10.0
# A thread that is blocked in a connection attempt is left to end at its timeout.
_JOIN_TIMEOUT_S = 0.3
_MIN_FRAME_INTERVAL_S = 1e-4


@dataclass(frozen=True)
class LiveStatus:
    """A snapshot of a live source's state. The counts start at 0 with each iteration."""

    connected: bool = False
    """Whether frames are arriving."""
    reconnect_count: int = 0
    """The number of times that frames resumed after a lost connection."""
    received_count: int = 0
    dropped_count: int = 0
    """The number of received frames that were not yielded."""
    last_error: str = ""
    """The latest problem, without credentials. It remains after the source recovers."""


class LiveCapture:
    """The frames that `receive_frames` gets from the live source `name`, which must not contain credentials."""

    def __init__(self, name: str, receive_frames: ReceiveFrames) -> None:
        self.name = name
        self._receive_frames = receive_frames
        self._thread: _CaptureThread | None = None

    def get_status(self) -> LiveStatus:
        """Return the state of the latest iteration. Any thread may call this."""
        return self._thread.status if self._thread else LiveStatus()

    def iterate_frames(
        self, stop: threading.Event | None = None, *, retry_first_connection: bool = False
    ) -> Generator[Frame, None, None]:
        """Connect, and yield the newest frame each time, until `stop` is set or the generator is closed.

        A lost connection is reestablished indefinitely. Only a pipeline that plays a file or has `num-buffers` ends.

        Raises:
            UserError: There is no first frame, unless `retry_first_connection` is set and a retry could succeed.
        """
        self._thread = thread = _CaptureThread(self.name, self._receive_frames, retry_first_connection)
        thread.start()
        try:
            while not (stop and stop.is_set()):
                if frame := thread.take_frame(STOP_POLL_PERIOD_S):
                    yield frame
                elif thread.is_finished:
                    if thread.error:
                        raise thread.error
                    return
        finally:
            thread.stop.set()
            thread.join(_JOIN_TIMEOUT_S)


class _CaptureThread(threading.Thread):
    """Runs `receive_frames` again after each `StreamError`, as its `FrameReceiver`. Only it modifies `status`."""

    def __init__(self, source_name: str, receive_frames: ReceiveFrames, retry_first_connection: bool) -> None:
        super().__init__(name="capture", daemon=True)
        self.stop = threading.Event()
        self.status = LiveStatus()
        self.error: Exception | None = None
        self._source_name = source_name
        self._receive_frames = receive_frames
        self._retry_first_connection = retry_first_connection
        self._condition = threading.Condition()
        self._frame: Frame | None = None
        self._has_ended = False
        self._clock = CaptureClock()
        self._time_s = -math.inf
        self._is_lost = False
        self._logged_problems: set[str] = set()

    @property
    def is_finished(self) -> bool:
        """Whether the capture has ended and its last frame was taken."""
        return self._has_ended and self._frame is None

    def take_frame(self, timeout_s: float) -> Frame | None:
        """Remove and return the newest frame, or None if none arrives within `timeout_s`."""
        with self._condition:
            self._condition.wait_for(lambda: self._frame or self._has_ended, timeout_s)
            frame, self._frame = self._frame, None
        return frame

    def put_image(
        self, read_image: Callable[[], LazyImage], timestamp_s: float | None, arrival_time_s: float | None = None
    ) -> None:
        """See `FrameReceiver`."""
        now_s = time.monotonic()
        unix_offset_s = time.time() - now_s
        time_s = arrival_time_s or now_s
        if timestamp_s is not None:
            time_s -= self._clock.estimate_delay(timestamp_s, time_s, unix_offset_s)
        self._time_s = max(time_s, self._time_s + _MIN_FRAME_INTERVAL_S)
        read_lazy_image = lru_cache(maxsize=None)(read_image)
        status = self.status
        frame = Frame(
            self._source_name,
            status.received_count,
            lambda: read_lazy_image().decode_full_size(),
            self._time_s,
            read_lazy_image=read_lazy_image,
            capture_time_s=self._time_s + unix_offset_s,
            has_stream_time=timestamp_s is not None,
        )
        if self._logged_problems:
            log.info("Receiving frames from %s.", self._source_name)
            self._logged_problems.clear()
        with self._condition:
            self.status = LiveStatus(
                connected=True,
                reconnect_count=status.reconnect_count + self._is_lost,
                received_count=status.received_count + 1,
                dropped_count=status.dropped_count + (self._frame is not None),
                last_error=status.last_error,
            )
            self._frame = frame
            self._condition.notify()
        self._is_lost = False

    def count_dropped_frames(self, frame_count: int) -> None:
        """See `FrameReceiver`."""
        self.status = replace(
            self.status,
            received_count=self.status.received_count + frame_count,
            dropped_count=self.status.dropped_count + frame_count,
        )

    def report_problem(self, message: str) -> None:
        """See `FrameReceiver`. Each message is logged once until frames resume."""
        self.status = replace(self.status, connected=False, last_error=message)
        if message not in self._logged_problems:
            self._logged_problems.add(message)
            log.warning("%s", message)

    def run(self) -> None:
        """Capture until `stop` is set, the source ends, or an error is not retried."""
        try:
            self._receive_with_retries()
        except Exception as error:  # noqa: BLE001 - re-raised by iterate_frames()
            self.error = error
        with self._condition:
            self.status = replace(self.status, connected=False, last_error=str(self.error or self.status.last_error))
            self._has_ended = True
            self._condition.notify()

    def _receive_with_retries(self) -> None:
        delay_s = 0.0
        while not self.stop.wait(delay_s):
            self._clock = CaptureClock()
            start_time_s = time.monotonic()
            try:
                self._receive_frames(self)
            except StreamError as error:
                has_had_frames = math.isfinite(self._time_s)
                if self.stop.is_set() or not (has_had_frames or self._retry_first_connection):
                    raise
                if self.status.connected and time.monotonic() - start_time_s > _MIN_STABLE_CONNECTION_S:
                    delay_s = _MIN_RETRY_DELAY_S
                elif isinstance(error, AuthenticationError):
                    # A server that has just restarted may not have loaded its accounts yet.
                    is_restarting = has_had_frames and delay_s <= _MAX_RETRY_DELAY_S
                    delay_s = 2 * _MAX_RETRY_DELAY_S if is_restarting else _AUTHENTICATION_RETRY_DELAY_S
                else:
                    delay_s = min(max(2 * delay_s, _MIN_RETRY_DELAY_S), _MAX_RETRY_DELAY_S)
                self._is_lost = has_had_frames
                self.report_problem(f"{error} Reconnecting.")
            else:
                return
