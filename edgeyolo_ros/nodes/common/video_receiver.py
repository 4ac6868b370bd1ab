"""Decodes the H.264 or H.265 messages of a topic on a dedicated thread."""

from __future__ import annotations

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

from std_msgs.msg import Header

from edgeyolo_core.common.dependencies import format_install_hint, is_installed
from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.lazy_decoding import DecodedMessage
from edgeyolo_core.ros_messages.fields import get_stamp_ns
from edgeyolo_core.streams.video.video_messages import get_video_format

MAX_QUEUE_DELAY_S = 0.5
# A single backlog may be due to a stall of the process.
_SUSTAINED_BACKLOG_COUNT = 3
_SUSTAINED_BACKLOG_WINDOW_S = 30.0


class VideoReceiver:
    """Decodes every packet, so that the consumer can drop any frame without corrupting those that follow.

    If a packet has waited for `MAX_QUEUE_DELAY_S`, decoding skips to a later key frame. If that recurs, it
    switches to frame threads, which have more throughput but delay each frame.

    Args:
        topic: The topic, for error messages.
        on_frame: Called on the decoding thread with the result of each packet that has a picture.
    """

    def __init__(self, topic: str, on_frame: Callable[[DecodedMessage], None]) -> None:
        self._topic = topic
        self._on_frame = on_frame
        self._executor = ThreadPoolExecutor(1, "decode")
        self._previous_sequence_number: int | None = None
        self._has_backlog = False
        self._backlog_times_s: deque[float] = deque(maxlen=_SUSTAINED_BACKLOG_COUNT)
        self._is_closed = False
        self._error: Exception | None = None
        self._decoder: Any = None
        if is_installed("av"):
            from edgeyolo_core.streams.video.packet_decoder import PacketDecoder

            self._decoder = PacketDecoder(topic, use_frame_threads=False)
        else:
            self._install_hint = format_install_hint("video")

    def submit_message(self, message: Any, header: Header, sequence_number: int | None) -> None:
        """Queue the video `message`, with its `header` and its DDS `sequence_number`, without blocking."""
        self._executor.submit(self._run_decoder, message, header, sequence_number, time.monotonic())

    def skip_to_key_frame(self) -> None:
        """Record that packets will be missed after those that are queued. The parameter sets are kept."""
        if self._decoder:
            self._executor.submit(self._decoder.skip_to_key_frame, f"{self._topic} resumes between key frames.")

    def raise_if_failed(self) -> None:
        """Re-raise any exception of the decoding thread."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Discard the queued messages and end the thread, without waiting for it."""
        self._is_closed = True
        self._executor.shutdown(wait=False)

    def _run_decoder(self, message: Any, header: Header, sequence_number: int | None, arrival_time_s: float) -> None:
        if self._is_closed:
            return
        try:
            for frame_header, image in self._decode_message(message, header, sequence_number, arrival_time_s):
                self._on_frame(DecodedMessage(frame_header, image))
        except Exception as error:  # noqa: BLE001 - re-raised by raise_if_failed()
            self._error = error

    def _decode_message(
        self, message: Any, header: Header, sequence_number: int | None, arrival_time_s: float
    ) -> list[tuple[Header, Any]]:
        decoder = self._decoder
        if decoder is None:
            return [(header, BadFrame(f"{self._topic} is a video, and PyAV is not installed. {self._install_hint}"))]
        previous_number, self._previous_sequence_number = self._previous_sequence_number, sequence_number
        content, video_format = bytes(message.data), get_video_format(message)
        # The frames that the decoder still holds at a gap are stale, so they are discarded.
        if self._check_backlog(arrival_time_s):
            cause = f"Decoding {self._topic} is too slow. Lower the encoder's resolution, frame rate or bit rate."
            decoder.skip_to_key_frame(cause)
            decoder.read_parameter_sets(content, video_format)
            return [(header, BadFrame(cause))]
        if previous_number is not None and sequence_number != previous_number + 1:
            decoder.skip_to_key_frame(f"{self._topic} has lost a video packet, or its publisher has restarted.")
        stamp_ns = get_stamp_ns(header) if sequence_number is None else 0
        return decoder.decode_packet(content, video_format, header, stamp_ns)

    def _check_backlog(self, arrival_time_s: float) -> bool:
        """Return whether a packet with `arrival_time_s` is overdue. Enable frame threads if that recurs."""
        now_s = time.monotonic()
        had_backlog, self._has_backlog = self._has_backlog, now_s - arrival_time_s > MAX_QUEUE_DELAY_S
        if self._has_backlog and not had_backlog:
            times_s = self._backlog_times_s
            times_s.append(now_s)
            if len(times_s) == _SUSTAINED_BACKLOG_COUNT and now_s - times_s[0] < _SUSTAINED_BACKLOG_WINDOW_S:
                self._decoder.use_frame_threads = True
        return self._has_backlog
