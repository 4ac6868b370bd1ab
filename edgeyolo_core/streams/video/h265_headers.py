"""Finds the key frames and the lost reference frames of an H.265 stream. Section numbers are those of ITU-T H.265.

Before version 8, FFmpeg's decoder substitutes a lost reference frame, and does not flag the pictures that use it.
"""

from __future__ import annotations

from typing import Dict, NamedTuple

from edgeyolo_core.streams.video.nal_units import BitReader, IncompletePicture, PictureHeader, iterate_nal_units

_RASL_TYPES = (8, 9)
_IRAP_TYPES = range(16, 24)
_IDR_TYPES = (19, 20)
_VPS, _SPS, _PPS = 32, 33, 34
_PROFILE_BITS, _LEVEL_BITS = 88, 8
_MAX_REFERENCE_COUNT = 16
_MAX_RECENT_DISTANCE = 32

# Maps the offset in picture order count of each retained picture to whether the current picture refers to it.
_ReferenceSet = Dict[int, bool]


class _SequenceParameters(NamedTuple):
    size_wh: tuple[int, int]
    color_plane_bits: int
    order_count_bits: int
    reference_sets: list[_ReferenceSet]


class _PictureParameters(NamedTuple):
    sequence_id: int
    output_flag_bits: int
    extra_header_bits: int


class H265HeaderParser:
    """Parses the packets of one stream in decoding order. It has the interface of `H264HeaderParser`."""

    def __init__(self) -> None:
        self.parameter_sets: dict[tuple[int, int], bytes] = {}
        self._sequences: dict[int, _SequenceParameters] = {}
        self._pictures: dict[int, _PictureParameters] = {}
        self._retained_order_counts: set[int] = set()
        self._recent_order_counts: set[int] = set()

    def parse_packet(self, packet: bytes) -> PictureHeader | None:
        """Return the header of the picture in `packet`, or None if it has no slice."""
        for nal_unit in iterate_nal_units(packet):
            nal_type = nal_unit[0] >> 1 & 63
            reader = BitReader(nal_unit[2:])
            if nal_type < _VPS:
                return self._parse_slice(reader, nal_type)
            if nal_type == _VPS:
                set_id = reader.read_bits(4)
            elif nal_type == _SPS:
                set_id, self._sequences[set_id] = _parse_sequence_parameters(reader)
            elif nal_type == _PPS:
                set_id, sequence_id = reader.read_unsigned(63), reader.read_unsigned(15)
                self._pictures[set_id] = _PictureParameters(sequence_id, reader.read_bits(2) & 1, reader.read_bits(3))
            else:
                continue
            self.parameter_sets[nal_type, set_id] = bytes(nal_unit)
        return None

    def _parse_slice(self, reader: BitReader, nal_type: int) -> PictureHeader:
        """Parse 7.3.6.1 up to the short-term reference picture set, and check that its pictures were received."""
        if not reader.read_bits(1):
            raise IncompletePicture
        is_key_frame = nal_type in _IRAP_TYPES
        reader.read_bits(is_key_frame)  # no_output_of_prior_pics_flag
        picture = self._pictures[reader.read_unsigned()]
        sequence = self._sequences[picture.sequence_id]
        if nal_type in _IDR_TYPES:
            self._retained_order_counts = {0}
            self._recent_order_counts = {0}
            return PictureHeader(sequence.size_wh, is_key_frame=True, has_missing_reference=False)
        reader.read_bits(picture.extra_header_bits)
        reader.skip_codes(1)  # slice_type
        reader.read_bits(picture.output_flag_bits + sequence.color_plane_bits)
        order_count = reader.read_bits(sequence.order_count_bits)
        sets = sequence.reference_sets
        if reader.read_bits(1):
            offsets = _get_reference_set(sets, reader.read_bits((len(sets) - 1).bit_length()))
        else:
            offsets = _parse_reference_set(reader, sets, is_in_slice=True)
        modulus = 1 << sequence.order_count_bits
        references = {(order_count + offset) % modulus: is_used for offset, is_used in offsets.items()}
        missing = references.keys() - self._retained_order_counts
        is_repeated = self._record_order_count(order_count, modulus, is_key_frame)
        has_missing_reference = not is_key_frame and (is_repeated or any(references[count] for count in missing))
        if not has_missing_reference:
            self._retained_order_counts = references.keys() - missing | {order_count}
        return PictureHeader(sequence.size_wh, is_key_frame, has_missing_reference, nal_type in _RASL_TYPES)

    def _record_order_count(self, order_count: int, modulus: int, is_key_frame: bool) -> bool:
        """Return whether a recent picture had `order_count`, as after the loss of an IDR picture, which resets it."""
        recent = set() if is_key_frame else self._recent_order_counts
        distance = min(modulus // 4, _MAX_RECENT_DISTANCE)
        self._recent_order_counts = {
            count for count in (*recent, order_count) if (count - order_count + distance) % modulus <= 2 * distance
        }
        return order_count in recent


def _parse_sequence_parameters(reader: BitReader) -> tuple[int, _SequenceParameters]:
    """Parse 7.3.2.2.1 up to the short-term reference picture sets, and return its id too."""
    sublayer_count = reader.read_bits(8) >> 1 & 7
    reader.read_bits(_PROFILE_BITS + _LEVEL_BITS)
    if sublayer_count:
        for flags in [reader.read_bits(2) for _ in range(8)][:sublayer_count]:
            reader.read_bits(_PROFILE_BITS * (flags >> 1) + _LEVEL_BITS * (flags & 1))
    sequence_id = reader.read_unsigned(15)
    color_plane_bits = 2 * reader.read_bits(reader.read_unsigned(3) == 3)
    size_wh = (reader.read_unsigned(), reader.read_unsigned())
    reader.skip_codes(4 * reader.read_bits(1) + 2)  # The conformance window and the bit depths.
    order_count_bits = reader.read_unsigned(12) + 4
    reader.skip_codes(3 * (sublayer_count * reader.read_bits(1) + 1) + 6)  # The buffer and block sizes.
    if reader.read_bits(1) and reader.read_bits(1):
        _skip_scaling_lists(reader)
    if reader.read_bits(3) & 1:  # pcm_enabled_flag
        reader.read_bits(8)
        reader.skip_codes(2)
        reader.read_bits(1)
    sets: list[_ReferenceSet] = []
    for _ in range(reader.read_unsigned(64)):
        sets.append(_parse_reference_set(reader, sets, is_in_slice=False))
    return sequence_id, _SequenceParameters(size_wh, color_plane_bits, order_count_bits, sets)


def _skip_scaling_lists(reader: BitReader) -> None:
    for coefficient_count in [16] * 6 + [64] * 6 + [65] * 8:
        reader.skip_codes(coefficient_count if reader.read_bits(1) else 1)


def _parse_reference_set(reader: BitReader, earlier_sets: list[_ReferenceSet], is_in_slice: bool) -> _ReferenceSet:
    """Parse 7.3.7."""
    offsets = {}
    if earlier_sets and reader.read_bits(1):
        base_index = len(earlier_sets) - 1 - (reader.read_unsigned() if is_in_slice else 0)
        base_set = _get_reference_set(earlier_sets, base_index)
        shift = (1 - 2 * reader.read_bits(1)) * (reader.read_unsigned() + 1)
        for base_offset in [*sorted(base_set, key=lambda offset: (offset > 0, abs(offset))), 0]:
            is_used = bool(reader.read_bits(1))
            if (is_used or reader.read_bits(1)) and base_offset + shift:
                offsets[base_offset + shift] = is_used
        return offsets
    counts = [reader.read_unsigned(_MAX_REFERENCE_COUNT) for _ in range(2)]
    for sign, count in zip((-1, 1), counts):
        offset = 0
        for _ in range(count):
            offset += sign * (reader.read_unsigned() + 1)
            offsets[offset] = bool(reader.read_bits(1))
    return offsets


def _get_reference_set(sets: list[_ReferenceSet], index: int) -> _ReferenceSet:
    if not 0 <= index < len(sets):
        raise ValueError("a reference picture set is undefined")
    return sets[index]
