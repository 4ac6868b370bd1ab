"""Finds the key frames and the lost reference frames of an H.264 stream. Section numbers are those of ITU-T H.264.

FFmpeg's decoder substitutes a lost reference frame, and does not flag the pictures that it predicts from it.
"""

from __future__ import annotations

from typing import NamedTuple

from edgeyolo_core.streams.video.nal_units import BitReader, IncompletePicture, PictureHeader, iterate_nal_units

_NON_IDR_SLICE, _IDR_SLICE, _SEI, _SPS, _PPS = 1, 5, 6, 7, 8
_RECOVERY_POINT_SEI = 6
# The slice_type of a picture that has only I slices is 7, but some encoders write 2.
_I_SLICE_TYPES = (2, 7)
_PROFILES_WITH_CHROMA_FORMAT = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


class _SequenceParameters(NamedTuple):
    size_wh: tuple[int, int]
    color_plane_bits: int
    frame_num_bits: int
    allows_gaps: bool
    allows_fields: bool


class H264HeaderParser:
    """Parses the packets of one stream in decoding order.

    Attributes:
        parameter_sets: The latest NAL unit of each parameter set, by its NAL unit type and id.
    """

    def __init__(self) -> None:
        self.parameter_sets: dict[tuple[int, int], bytes] = {}
        self._sequences: dict[int, _SequenceParameters] = {}
        self._sequence_ids: dict[int, int] = {}
        self._reference_frame_num = 0

    def parse_packet(self, packet: bytes) -> PictureHeader | None:
        """Return the header of the picture in `packet`, or None if it has no slice.

        Raises:
            KeyError: The picture's parameter sets have not been received.
            ValueError: A header is invalid.
        """
        is_recovery_point = False
        for nal_unit in iterate_nal_units(packet):
            nal_type = nal_unit[0] & 31
            reader = BitReader(nal_unit[1:])
            if nal_type == _SPS:
                sequence_id, self._sequences[sequence_id] = _parse_sequence_parameters(reader)
                self.parameter_sets[nal_type, sequence_id] = bytes(nal_unit)
            elif nal_type == _PPS:
                picture_id = reader.read_unsigned(255)
                self._sequence_ids[picture_id] = reader.read_unsigned(31)
                self.parameter_sets[nal_type, picture_id] = bytes(nal_unit)
            elif nal_type == _SEI:
                is_recovery_point |= reader.read_bits(8) == _RECOVERY_POINT_SEI
            elif nal_type in (_NON_IDR_SLICE, _IDR_SLICE):
                return self._parse_slice(reader, nal_type == _IDR_SLICE, nal_unit[0] > 31, is_recovery_point)
        return None

    def _parse_slice(
        self, reader: BitReader, is_idr: bool, is_reference: bool, is_recovery_point: bool
    ) -> PictureHeader:
        """Parse 7.3.3 up to frame_num, which increases by 1 after each reference frame."""
        if reader.read_unsigned():
            raise IncompletePicture
        is_intra = reader.read_unsigned() in _I_SLICE_TYPES
        sequence = self._sequences[self._sequence_ids[reader.read_unsigned()]]
        reader.read_bits(sequence.color_plane_bits)
        frame_num = reader.read_bits(sequence.frame_num_bits)
        step = (frame_num - self._reference_frame_num) % (1 << sequence.frame_num_bits)
        is_continuous = is_idr or step == 1 or sequence.allows_gaps or (step == 0 and sequence.allows_fields)
        if is_reference:
            self._reference_frame_num = frame_num
        return PictureHeader(sequence.size_wh, is_idr or is_intra or is_recovery_point, not is_continuous)


def _parse_sequence_parameters(reader: BitReader) -> tuple[int, _SequenceParameters]:
    """Parse 7.3.2.1.1 up to frame_mbs_only_flag, and return its id too."""
    profile = reader.read_bits(24) >> 16
    sequence_id = reader.read_unsigned(31)
    color_plane_bits = 0
    if profile in _PROFILES_WITH_CHROMA_FORMAT:
        is_444 = reader.read_unsigned(3) == 3
        color_plane_bits = 2 * reader.read_bits(is_444)
        reader.skip_codes(2)
        if reader.read_bits(2) & 1:  # seq_scaling_matrix_present_flag
            for index in range(12 if is_444 else 8):
                if reader.read_bits(1):
                    _skip_scaling_list(reader, 16 if index < 6 else 64)
    frame_num_bits = reader.read_unsigned(12) + 4
    order_count_type = reader.read_unsigned(2)
    if order_count_type == 0:
        reader.skip_codes(1)
    elif order_count_type == 1:
        reader.read_bits(1)
        reader.skip_codes(2)
        reader.skip_codes(reader.read_unsigned(255))
    reader.skip_codes(1)  # max_num_ref_frames
    allows_gaps = bool(reader.read_bits(1))
    width, height = 16 * (reader.read_unsigned() + 1), 16 * (reader.read_unsigned() + 1)
    allows_fields = not reader.read_bits(1)
    size_wh = (width, 2 * height if allows_fields else height)
    return sequence_id, _SequenceParameters(size_wh, color_plane_bits, frame_num_bits, allows_gaps, allows_fields)


def _skip_scaling_list(reader: BitReader, length: int) -> None:
    scale = 8
    for _ in range(length):
        scale = (scale + reader.read_signed()) % 256
        if not scale:
            return
