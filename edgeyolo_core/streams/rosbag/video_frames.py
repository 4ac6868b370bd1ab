"""Decode the H.264 or H.265 messages of a bag topic to frames."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from typing import Any, Iterable, Iterator

from edgeyolo_core.common.dependencies import format_install_hint, is_installed
from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.frames import BagMessageInfo, Frame, create_unreadable_frame
from edgeyolo_core.streams.video.video_messages import StreamStartError, get_video_format

log = logging.getLogger(__name__)


class VideoTopic:
    """A topic of video packets. `name` identifies it in messages, and `bag_name` is the source of its frames."""

    def __init__(self, name: str, bag_name: str) -> None:
        self._name = name
        self._bag_name = bag_name
        self._has_logged_start = False
        self._has_logged_gaps = False

    def decode_frames(self, messages: Iterable[tuple[BagMessageInfo, Any] | BadFrame]) -> Iterator[Frame]:
        """Yield the frames in `messages` in display order, from the first key frame on.

        Raises:
            UserError: PyAV is not installed, or no frame can be decoded.
        """
        index = 0
        recorded_ns = 0
        # A recording rarely starts at a key frame, so the frames before the first one are not errors.
        skipped_count = 0
        last_error = None
        for info, image in self._decode_packets(messages):
            if isinstance(image, BadFrame) and (index == 0 or isinstance(image, StreamStartError)):
                skipped_count += 1
                last_error = image
                continue
            if isinstance(image, BadFrame):
                yield create_unreadable_frame(self._bag_name, index, f"Frame {index} cannot be decoded. {image}")
            else:
                if index == 0 and last_error and not self._has_logged_start:
                    self._has_logged_start = True
                    cause = f"{self._name} starts between key frames."
                    cause = cause if isinstance(last_error, StreamStartError) else str(last_error)
                    log.warning("%s Its first %d frame(s) are skipped.", cause, skipped_count)
                # A B-frame is recorded after a frame that it precedes. --out-bag needs times that do not decrease.
                recorded_ns = max(recorded_ns, info.recorded_ns)
                yield Frame(
                    self._bag_name,
                    index,
                    image.decode_full_size,
                    time_s=(info.stamp_ns or recorded_ns) / 1e9,
                    bag_info=replace(info, recorded_ns=recorded_ns),
                    read_lazy_image=partial(LazyImage.from_image, image),
                )
            index += 1
        if index == 0 and isinstance(last_error, StreamStartError):
            raise UserError(
                f"{self._name} starts between key frames, and has no key frame with its SPS and PPS. Record for "
                "longer than the key frame interval, or from before the encoder starts."
            )
        if index == 0:
            raise UserError(str(last_error or f"{self._name} has no video frame."))

    def _decode_packets(
        self, messages: Iterable[tuple[BagMessageInfo, Any] | BadFrame]
    ) -> Iterator[tuple[Any, LazyImage | BadFrame]]:
        if not is_installed("av"):
            raise UserError(f"{self._name} is a video, and PyAV is not installed. {format_install_hint('video')}")
        from edgeyolo_core.streams.video.packet_decoder import PacketDecoder

        decoder: PacketDecoder[BagMessageInfo] = PacketDecoder(self._name, use_frame_threads=True, is_recording=True)
        try:
            for item in messages:
                if isinstance(item, BadFrame):
                    yield from decoder.skip_to_key_frame(str(item))
                    yield None, item
                else:
                    info, message = item
                    yield from decoder.decode_packet(
                        bytes(message.data), get_video_format(message), info, info.stamp_ns
                    )
        except UserError:
            # The bag is truncated, but the frames that the decoder holds are intact.
            yield from decoder.flush_frames()
            raise
        yield from decoder.flush_frames()
        if decoder.stamp_gaps.ambiguous_gap_count and not self._has_logged_gaps:
            self._has_logged_gaps = True
            log.warning(
                "%s has %d gap(s) in its stamps, but its slice headers are continuous, so no frame was skipped. If the "
                "recorder lost messages there, the frames up to the next key frame are corrupt.",
                self._name,
                decoder.stamp_gaps.ambiguous_gap_count,
            )
