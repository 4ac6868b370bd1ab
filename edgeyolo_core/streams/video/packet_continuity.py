"""Detection of the packets that FFmpeg's demuxers skip without an error, to resynchronize after corrupt data."""

from __future__ import annotations

from typing import Any

from edgeyolo_core.streams.video.decoder import MAX_CONSECUTIVE_CORRUPT_FRAMES, UNKNOWN_AVI_FRAME_COUNT

# More than the cluster and block headers between two packets of Matroska or FLV.
_MAX_HEADER_BYTES = 256
_FORMATS_WITH_DURATION = ("matroska,webm", "flv", "asf")
_DURATION_TOLERANCE_S = 0.5


class PacketContinuity:
    """Tracks the byte positions and timestamps of the packets of a PyAV `container`, whose video is `stream`."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container = container
        self._stream = stream
        self._format_name = container.format.name
        # WebM stores an alpha plane between the packets.
        has_alpha = "alpha_mode" in map(str.lower, stream.metadata)
        self._is_contiguous = self._format_name in ("matroska,webm", "flv") and not has_alpha
        self._end_position = 0
        self._has_skipped_bytes = False
        self._end_s = 0.0
        self._last_ticks: int | None = None
        self._max_step_ticks = 1

    def count_packets_lost_before(self, packet: Any) -> int:
        """Record `packet`, of any stream. Return the number of video packets that were skipped just before it."""
        if self._is_contiguous and packet.pos is not None:
            self._has_skipped_bytes |= 0 < self._end_position < packet.pos - _MAX_HEADER_BYTES
            self._end_position = max(self._end_position, packet.pos) + packet.size
        if packet.pts is not None:
            self._end_s = max(self._end_s, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        ticks = packet.dts if self._format_name == "avi" else packet.pts
        if packet.stream.index != self._stream.index or ticks is None:
            return 0
        last_ticks = ticks if self._last_ticks is None else self._last_ticks
        self._last_ticks = max(ticks, last_ticks)
        has_skipped_bytes = self._has_skipped_bytes
        self._has_skipped_bytes = False
        # A timestamp gap alone is a variable frame rate, and skipped bytes alone are an index or padding.
        if has_skipped_bytes and packet.duration:
            return min(max(round((ticks - last_ticks) / packet.duration) - 1, 0), MAX_CONSECUTIVE_CORRUPT_FRAMES)
        self._max_step_ticks = max(self._max_step_ticks, ticks - last_ticks)
        return 0

    def describe_missing_end(self) -> str | None:
        """Return an error clause if the recorded packets end before the length in the header, otherwise None."""
        tick_s = float(self._stream.time_base)
        if self._format_name == "avi" and self._stream.frames < UNKNOWN_AVI_FRAME_COUNT:
            end_ticks = (self._last_ticks or 0) + self._max_step_ticks
            if end_ticks < self._stream.frames:
                return f"it has {end_ticks} of its {self._stream.frames} frames"
        if self._format_name in _FORMATS_WITH_DURATION:
            duration_s = (self._container.duration or 0) / 1e6
            if self._end_s + max(_DURATION_TOLERANCE_S, self._max_step_ticks * tick_s) < duration_s:
                return f"it ends after {self._end_s:.2f} of its {duration_s:.2f} s"
        return None
