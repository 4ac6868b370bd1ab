"""Decodes the H.264 and H.265 packets of a topic, and rejects every picture that depends on a lost packet."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import av

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.image_header import check_image_size
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.video.frame_converter import FrameConverter
from edgeyolo_core.streams.video.h264_headers import H264HeaderParser
from edgeyolo_core.streams.video.h265_headers import H265HeaderParser
from edgeyolo_core.streams.video.nal_units import START_CODE, IncompletePicture, PictureHeader
from edgeyolo_core.streams.video.pyav_decoder import configure_decoder
from edgeyolo_core.streams.video.stamp_gaps import StampGapDetector
from edgeyolo_core.streams.video.video_messages import StreamStartError, find_codec_name, find_luma_encoding

Tag = TypeVar("Tag")

_HEADER_PARSERS: dict[str, Any] = {"h264": H264HeaderParser, "hevc": H265HeaderParser}
# Reordering and frame threading each delay a picture by up to 16 packets.
_MAX_DELAY_PACKETS = 64
_RECOVERY_HINT = "Frames are skipped until the next key frame; a shorter key frame interval shortens the gap."


class _PendingPacket(NamedTuple):
    tag: Any
    stamp_ns: int
    is_key_frame: bool
    error: BadFrame
    """Its result if the decoder outputs no frame for it."""


class PacketDecoder(Generic[Tag]):
    """Decodes Annex B packets of one frame each. Not thread-safe.

    Each packet that has a picture gives one result, in display order: its tag, and its image or the reason why it has
    none. A picture that follows a lost or corrupt packet has none until the next key frame.

    Args:
        name: Identifies the stream in error messages.
        use_frame_threads: Whether to decode consecutive frames in parallel, which delays each by several packets. A
            change of this attribute applies after the next `skip_to_key_frame`.
        is_recording: Whether to keep the frames after a gap in the stamps that may be a pause of the camera.
    """

    def __init__(self, name: str, use_frame_threads: bool, is_recording: bool = False) -> None:
        self.stamp_gaps = StampGapDetector(is_ambiguous_gap_loss=not is_recording)
        self.use_frame_threads = use_frame_threads
        self._name = name
        self._converter = FrameConverter(name)
        self._video_format: str | None = None
        self._luma_encoding: str | None = None
        self._codec_name: str | None = None
        self._parser: Any = None
        self._context: Any = None
        self._has_unsent_parameter_sets = False
        self._packet_index = 0
        self._pending_packets: dict[int, _PendingPacket] = {}
        self._results: list[tuple[Tag, LazyImage | BadFrame]] = []
        self._corrupt_index: int | None = None
        self._error: BadFrame = StreamStartError(f"{name} starts between key frames. {_RECOVERY_HINT}")

    def decode_packet(
        self, content: bytes, video_format: str, tag: Tag, stamp_ns: int = 0
    ) -> list[tuple[Tag, LazyImage | BadFrame]]:
        """Decode `content`, and return the results that are complete.

        Args:
            content: The packet.
            video_format: The message field that names the codec.
            tag: Identifies the packet in its result.
            stamp_ns: The capture time, which reveals some losses. Pass 0 if losses are known from sequence numbers.
        """
        try:
            picture = self._parse_packet(content, video_format)
        except BadFrame as error:
            self._close_context(error)
            self._results.append((tag, error))
        else:
            if picture is None:
                self._has_unsent_parameter_sets = True
            else:
                self._decode_picture(content, picture, tag, stamp_ns)
        return self._take_results()

    def read_parameter_sets(self, content: bytes, video_format: str) -> None:
        """Keep the parameter sets of `content`, a packet that is skipped. The arguments are as in `decode_packet`."""
        with suppress(BadFrame):
            self._parse_packet(content, video_format)

    def skip_to_key_frame(self, cause: str) -> list[tuple[Tag, LazyImage | BadFrame]]:
        """Return the delayed results, and reject the packets before the next key frame with the sentence `cause`."""
        if self._context:
            self._close_context(BadFrame(f"{cause} {_RECOVERY_HINT}"))
        return self._take_results()

    def flush_frames(self) -> list[tuple[Tag, LazyImage | BadFrame]]:
        """Return the delayed results at the end of the stream."""
        self._close_context(self._error)
        return self._take_results()

    def _take_results(self) -> list[tuple[Tag, LazyImage | BadFrame]]:
        results, self._results = self._results, []
        return results

    def _parse_packet(self, content: bytes, video_format: str) -> PictureHeader | None:
        if video_format != self._video_format:
            codec_name = find_codec_name(video_format)
            if codec_name is None:
                raise BadFrame(f"{self._name} has the codec {video_format!r}, but only H.264 and H.265 are supported.")
            if codec_name != self._codec_name:
                self._close_context(self._error)
                self._codec_name, self._parser = codec_name, _HEADER_PARSERS[codec_name]()
            self._video_format, self._luma_encoding = video_format, find_luma_encoding(video_format)
        if not content:
            return None
        if not content.startswith((START_CODE, b"\0" + START_CODE)):
            raise BadFrame(f"{self._name} has a {video_format} packet without a start code. Publish Annex B data.")
        try:
            picture: PictureHeader | None = self._parser.parse_packet(content)
        except KeyError:
            raise (BadFrame if self._packet_index else StreamStartError)(
                f"{self._name} starts between key frames, and its parameter sets have not arrived yet. If this "
                "persists, make the encoder repeat its SPS and PPS at each key frame."
            ) from None
        except IncompletePicture:
            raise BadFrame(f"{self._name} has a message with part of a frame. Publish one frame a message.") from None
        except ValueError as error:
            raise BadFrame(f"{self._name} has a corrupt {video_format} packet: {error}. {_RECOVERY_HINT}") from None
        if picture:
            check_image_size(*picture.size_wh, self._name)
        return picture

    def _decode_picture(self, content: bytes, picture: PictureHeader, tag: Tag, stamp_ns: int) -> None:
        if self._context and picture.has_missing_reference and not picture.is_leading:
            self._close_context(self._create_loss_error())
        elif self._context and picture.is_key_frame:
            if self._corrupt_index is None and not self.stamp_gaps.has_loss:
                self._error = self._create_loss_error()
            else:
                # After a key frame other than an IDR, only a new decoder withholds the frames that are not yet intact.
                self._close_context(self._error)
        if not picture.is_key_frame and (picture.has_missing_reference or not self._context):
            self._results.append((tag, self._error))
            return
        if self._has_unsent_parameter_sets or not self._context:
            parameter_sets = [START_CODE + nal_unit for _, nal_unit in sorted(self._parser.parameter_sets.items())]
            content = b"".join([*parameter_sets, content])
            self._has_unsent_parameter_sets = False
        if not self._context:
            self._context = av.CodecContext.create(self._codec_name, "r")
            configure_decoder(self._context, picture.size_wh, self.use_frame_threads)
        # Unlike `av.Packet(content)`, this has the padding that the decoder reads past the end.
        packet = av.Packet(len(content))
        packet.update(content)
        self._packet_index += 1
        packet.pts = self._packet_index
        self._pending_packets[self._packet_index] = _PendingPacket(tag, stamp_ns, picture.is_key_frame, self._error)
        self._run_decoder(packet)
        if omitted := self._pending_packets.pop(self._packet_index - _MAX_DELAY_PACKETS, None):
            self._results.append((omitted.tag, omitted.error))

    def _run_decoder(self, packet: Any) -> None:
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError:
            self._mark_corrupt(self._packet_index, self._create_corruption_error())
            if pending := self._pending_packets.get(self._packet_index):
                self._pending_packets[self._packet_index] = pending._replace(error=self._error)
            return
        for frame in frames:
            if pending := self._pending_packets.pop(frame.pts, None):
                self._results.append((pending.tag, self._convert_frame(frame, pending)))

    def _convert_frame(self, frame: Any, pending: _PendingPacket) -> LazyImage | BadFrame:
        self.stamp_gaps.add_frame(pending.stamp_ns, frame.pts, pending.is_key_frame)
        if frame.is_corrupt:
            self._mark_corrupt(frame.pts, self._create_corruption_error())
        if self.stamp_gaps.has_loss:
            self._error = self._create_loss_error()
            return self._error
        if self._corrupt_index is not None:
            if not pending.is_key_frame or frame.pts <= self._corrupt_index:
                return self._error
            self._corrupt_index = None
        try:
            return self._converter.create_lazy_image(frame, self._luma_encoding)
        except BadFrame as error:
            return error

    def _mark_corrupt(self, packet_index: int, error: BadFrame) -> None:
        self._corrupt_index = max(packet_index, self._corrupt_index or 0)
        self._error = error

    def _close_context(self, error: BadFrame) -> None:
        """Flush the decoder. `error` is the result of each following packet until a key frame."""
        if self._context:
            self._run_decoder(None)
            self._results += [(pending.tag, pending.error) for pending in self._pending_packets.values()]
            self._pending_packets.clear()
            self._context = self._corrupt_index = None
            self.stamp_gaps.reset_stream()
        self._error = error

    def _create_loss_error(self) -> BadFrame:
        return BadFrame(f"{self._name} has lost a video packet. {_RECOVERY_HINT}")

    def _create_corruption_error(self) -> BadFrame:
        return BadFrame(f"{self._name} has a corrupt video packet. {_RECOVERY_HINT}")
