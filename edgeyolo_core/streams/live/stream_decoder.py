"""Decode a live stream's packets without accumulating latency, and without giving a frame that lacks a reference."""

from __future__ import annotations

import os
import time
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import av

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.live.connection import FrameReceiver
from edgeyolo_core.streams.video.frame_converter import FrameConverter
from edgeyolo_core.streams.video.pyav_decoder import configure_decoder

# With this backlog, decoding skips to a key frame that has already arrived.
_SKIP_BACKLOG_S = 0.2
# With this one, it stops until the next key frame arrives.
_MAX_BACKLOG_S = 1.0
# Each frame thread after the first delays the output by a frame, so they start only after consecutive skips.
_SKIPS_BEFORE_FRAME_THREADING = 2
_MAX_FRAME_THREADS = 4
_KEY_FRAME_WARNING_DELAY_S = 2.5
# A connection starts with the packets that probing buffered. For this long, a frame with a queued successor is dropped.
_CATCH_UP_DURATION_S = 0.3
# More than reordering and frame threading delay a frame.
_MAX_PENDING_PACKETS = 64


class ReceivedPacket(NamedTuple):
    """An `av.Packet`, with the times that `FrameReceiver.put_image` takes, and the time at which it was queued."""

    packet: Any
    timestamp_s: float | None
    arrival_time_s: float
    queued_time_s: float


class StreamDecoder:
    """Decodes one connection of the source `name` for `receiver`, with FFmpeg's `codec_name` and its `extradata`."""

    def __init__(self, name: str, codec_name: str, extradata: bytes | None, receiver: FrameReceiver) -> None:
        self._name = name
        self._codec_name = codec_name
        self._extradata = extradata
        self._receiver = receiver
        self._converter = FrameConverter(name)
        self._uses_frame_threads = False
        self._context = self._create_context()
        self._packet_index = 0
        self._pending_packets: dict[int, ReceivedPacket] = {}
        self._consecutive_skip_count = 0
        self._has_skipped = False
        self._last_output_time_s = time.monotonic()
        self._catch_up_end_s = time.monotonic() + _CATCH_UP_DURATION_S
        self._needs_key_frame = True
        self._cause = "starts between key frames"

    def decode_next_packet(self, packets: deque[ReceivedPacket]) -> None:
        """Remove the oldest of `packets` and decode it. If they have waited too long, remove several.

        Another thread may append to `packets` meanwhile.
        """
        self._skip_backlog(packets)
        received = packets.popleft()
        packet = received.packet
        if packet.is_corrupt:
            self._wait_for_key_frame("has lost packets")
        elif packet.is_keyframe:
            self._start_key_frame_interval()
        if self._needs_key_frame:
            self._receiver.count_dropped_frames(1)
        else:
            self._decode_packet(received, packets)
        if time.monotonic() - self._last_output_time_s > _KEY_FRAME_WARNING_DELAY_S:
            self._receiver.report_problem(
                f"{self._name} {self._cause}, so decoding waits for the next key frame. Set the encoder to send one "
                "every second, with its SPS and PPS."
            )

    def _skip_backlog(self, packets: deque[ReceivedPacket]) -> None:
        backlog_s = packets[-1].queued_time_s - packets[0].queued_time_s
        if backlog_s < _SKIP_BACKLOG_S:
            return
        key_index = max((index for index, item in enumerate(packets.copy()) if item.packet.is_keyframe), default=0)
        if key_index or (backlog_s > _MAX_BACKLOG_S and not packets[0].packet.is_keyframe):
            self._wait_for_key_frame("is decoded too slowly")
            self._has_skipped = True
            self._receiver.count_dropped_frames(key_index)
            for _ in range(key_index):
                packets.popleft()

    def _wait_for_key_frame(self, cause: str) -> None:
        self._needs_key_frame = True
        self._cause = cause

    def _start_key_frame_interval(self) -> None:
        self._consecutive_skip_count = self._consecutive_skip_count + 1 if self._has_skipped else 0
        self._has_skipped = False
        if self._consecutive_skip_count >= _SKIPS_BEFORE_FRAME_THREADING and not self._uses_frame_threads:
            self._uses_frame_threads = True
            self._context = self._create_context()
        elif self._needs_key_frame and self._packet_index:
            self._context.flush_buffers()
        self._needs_key_frame = False

    def _create_context(self) -> Any:
        context: Any = av.CodecContext.create(self._codec_name, "r")
        if self._extradata:
            context.extradata = self._extradata
        configure_decoder(context, (0, 0), self._uses_frame_threads)
        context.thread_count = min(len(os.sched_getaffinity(0)), _MAX_FRAME_THREADS)
        return context

    def _decode_packet(self, received: ReceivedPacket, newer_packets: deque[ReceivedPacket]) -> None:
        # The decoder copies this to the packet's frame, which it may return later.
        self._packet_index += 1
        received.packet.pts = self._packet_index
        self._pending_packets[self._packet_index] = received
        self._pending_packets.pop(self._packet_index - _MAX_PENDING_PACKETS, None)
        try:
            frames = self._context.decode(received.packet)
        except av.FFmpegError:
            self._wait_for_key_frame("has a frame that cannot be decoded")
            return
        for frame in frames:
            if frame.is_corrupt:
                self._wait_for_key_frame("has a corrupt frame")
                return
            _, timestamp_s, arrival_time_s, _ = self._pending_packets.pop(frame.pts, received)
            if newer_packets and time.monotonic() < self._catch_up_end_s:
                self._receiver.count_dropped_frames(1)
                continue
            image = self._converter.create_lazy_image(frame)
            self._receiver.put_image(partial(LazyImage.from_image, image), timestamp_s, arrival_time_s)
            self._last_output_time_s = time.monotonic()
