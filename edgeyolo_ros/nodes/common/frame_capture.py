"""Captures a frame source on a thread, stamps its frames and publishes their CameraInfo."""

from __future__ import annotations

import threading
import time
from contextlib import closing
from typing import Callable, Generator, Iterator

from builtin_interfaces.msg import Time
from rclpy.node import Node
from rclpy.qos import QoSProfile
from std_msgs.msg import Header

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.imaging.lazy_decoding import DecodedMessage
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.frames import Frame
from edgeyolo_core.streams.live.capture import LiveCapture, LiveStatus
from edgeyolo_core.streams.live.sources import open_http_stream
from edgeyolo_core.streams.live.urls import URL_PATTERN, StreamUrl
from edgeyolo_core.streams.sources import open_source
from edgeyolo_ros.nodes.common.camera_info_publisher import CameraInfoPublisher
from edgeyolo_ros.nodes.common.diagnostics_publisher import WARN
from edgeyolo_ros.nodes.common.image_subscriber import RELIABILITY_POLICIES
from edgeyolo_ros.nodes.common.rate_limiter import RateLimiter
from edgeyolo_ros.nodes.common.source_settings import CameraSource

# Time for DDS to deliver the last messages of a source before their publishers are destroyed.
EXIT_DELAY_S = 1.0
_IMAGE_FILE_RATE_HZ = 10.0
_QUEUE_DEPTH = 5
_ENABLE_POLL_PERIOD_S = 0.02


class FrameCapture:
    """Passes the frames of a source to `on_frame` while `enabled`, from a background thread.

    A live source is connected only while enabled, is retried until it delivers, and gives its newest frame with the
    capture time. A recording is played at its frame rate with the current time, and pauses while disabled.

    Args:
        node: The node whose clock stamps the frames, and that publishes `camera_info`.
        settings: The source and how to play it.
        image_topic: The resolved topic on which the caller publishes the frames.
        on_frame: Called with each frame, after its CameraInfo is published. No pixel has been converted yet.

    Attributes:
        name: The source, without credentials.
        qos: The QoS of the camera's topics.
        camera_info_publisher: The publisher of `camera_info`.
        last_frame_time_s: The monotonic time of the last live frame, even if `rate_hz` skipped it.
        has_ended: Whether the source has ended, and `loop` is false.

    Raises:
        UserError: The source or the calibration file cannot be opened.
    """

    def __init__(
        self, node: Node, settings: CameraSource, image_topic: str, on_frame: Callable[[DecodedMessage], None]
    ) -> None:
        self._clock = node.get_clock()
        self._settings = settings
        self._on_frame = on_frame
        self._source = open_source(settings.source, settings.bag_topic or None)
        if settings.loop and self._source.is_single_image and URL_PATTERN.match(settings.source):
            # Repeating one download of a camera's snapshot would give an old image new stamps.
            self._source = open_http_stream(StreamUrl.parse(settings.source), None)
        self.name = redact_credentials(settings.source)
        self.qos = QoSProfile(depth=_QUEUE_DEPTH, reliability=RELIABILITY_POLICIES[settings.reliability])
        self.camera_info_publisher = CameraInfoPublisher(node, image_topic, settings.calibration, self.qos)
        self.last_frame_time_s = time.monotonic()
        self.has_ended = False
        self._stop = threading.Event()
        # Each enabled period has its own event, so that a brief pause also ends the iteration of a live source.
        self._disabled = threading.Event()
        self._disabled.set()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._deliver_frames, name="source", daemon=True)

    @property
    def enabled(self) -> bool:
        """Whether frames are captured. It is false initially."""
        return not self._disabled.is_set()

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        if not enabled:
            self._disabled.set()
        elif not self.enabled:
            self._disabled = threading.Event()

    @property
    def is_live(self) -> bool:
        """Whether the source is a camera or stream, and not a recording."""
        return self._source.is_live

    def start(self) -> None:
        """Start the background thread."""
        self._thread.start()

    def raise_if_failed(self) -> None:
        """Re-raise the exception that ended the background thread, if any."""
        if self._error:
            raise self._error

    def request_stop(self) -> None:
        """Signal the background thread to exit. Does not block."""
        self._stop.set()
        self._disabled.set()

    def wait_until_stopped(self, timeout_s: float) -> bool:
        """Wait for the background thread after `request_stop`, and return whether it exited within `timeout_s`."""
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def find_problem(self) -> tuple[bytes, str, str] | None:
        """Return the diagnostic level, state and advice if an enabled live source is not delivering frames."""
        status = self._get_status()
        if status.connected or self.has_ended:
            return None
        return WARN, "no stream", status.last_error or f"Connecting to {self.name}."

    def get_diagnostic_values(self) -> dict[str, object]:
        """Return the source's entries for /diagnostics. The counts restart when the capture is enabled."""
        status = self._get_status()
        return {
            "source": self.name,
            "reconnects": status.reconnect_count,
            "lost": status.dropped_count,
            "last_error": status.last_error,
        }

    def _get_status(self) -> LiveStatus:
        return self._source.live.get_status() if self._source.live else LiveStatus(connected=True)

    def _deliver_frames(self) -> None:
        try:
            frames = self._capture_live(self._source.live) if self._source.live else self._play_recording()
            with closing(frames):
                for image, stamp in frames:
                    header = Header(stamp=stamp, frame_id=self._settings.frame_id)
                    if isinstance(image, LazyImage):
                        self.camera_info_publisher.publish(image.size_wh, header)
                    self._on_frame(DecodedMessage(header, image))
        except Exception as error:  # noqa: BLE001 - re-raised by raise_if_failed()
            self._error = error
        else:
            self.has_ended = True

    def _wait_until_enabled(self) -> bool:
        """Block while the capture is disabled, and return False if it is stopped."""
        while not (self.enabled or self._stop.wait(_ENABLE_POLL_PERIOD_S)):
            pass
        return not self._stop.is_set()

    def _capture_live(self, live: LiveCapture) -> Generator[tuple[LazyImage | BadFrame, Time], None, None]:
        rate_limiter = RateLimiter(self._settings.rate_hz)
        while self._wait_until_enabled():
            disabled = self._disabled
            with closing(live.iterate_frames(disabled, retry_first_connection=True)) as frames:
                for frame in frames:
                    self.last_frame_time_s = time.monotonic()
                    if rate_limiter.try_acquire(self.last_frame_time_s):
                        yield _read_lazy_image(frame), self._create_capture_stamp(frame)
            if not (disabled.is_set() or self._settings.loop):
                return

    def _create_capture_stamp(self, frame: Frame) -> Time:
        if frame.capture_time_s is None or self._clock.ros_time_is_active:
            return self._clock.now().to_msg()
        seconds, nanoseconds = divmod(round(frame.capture_time_s * 1e9), 10**9)
        return Time(sec=seconds, nanosec=nanoseconds)

    def _play_recording(self) -> Generator[tuple[LazyImage | BadFrame, Time], None, None]:
        period_s = 1 / (self._settings.rate_hz or self._source.rate_hz or _IMAGE_FILE_RATE_HZ)
        due_time_s = 0.0
        for image in self._read_recording():
            # A bad frame does not wait, so that an unreadable source fails at startup.
            if isinstance(image, LazyImage):
                self._stop.wait(due_time_s - time.monotonic())
                if not self._wait_until_enabled():
                    return
                now_s = time.monotonic()
                # After a pause or a slow frame, the schedule restarts, so that no burst follows.
                due_time_s = (due_time_s if now_s - due_time_s < period_s else now_s) + period_s
            yield image, self._clock.now().to_msg()

    def _read_recording(self) -> Iterator[LazyImage | BadFrame]:
        """Yield the images of the source, repeatedly if `loop` is set."""
        while True:
            image: LazyImage | BadFrame = BadFrame("It is empty.")
            has_valid_frame = False
            for frame in self._source.iterate_frames():
                image = _read_lazy_image(frame)
                has_valid_frame = has_valid_frame or isinstance(image, LazyImage)
                yield image
            if not has_valid_frame:
                raise UserError(f"No frame of {self.name} could be read. {image}")
            if not self._settings.loop:
                return
            # A single image file is decoded only once.
            while self._source.is_single_image:
                yield image


def _read_lazy_image(frame: Frame) -> LazyImage | BadFrame:
    try:
        return frame.read_lazy_image() if frame.read_lazy_image else LazyImage.from_image(frame.read_image())
    except BadFrame as error:
        return error
