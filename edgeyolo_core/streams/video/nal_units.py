"""The syntax that H.264 and H.265 share: Annex B start codes and Exp-Golomb codes."""

from __future__ import annotations

from typing import Iterator, NamedTuple

START_CODE = b"\0\0\1"
# The fields that are read from a slice header or parameter set are within this many bytes of its start.
_MAX_HEADER_BYTES = 2048


class PictureHeader(NamedTuple):
    """What the first slice of a picture declares."""

    size_wh: tuple[int, int]
    """The coded size, before cropping."""
    is_key_frame: bool
    """Whether decoding can start at this picture."""
    has_missing_reference: bool
    is_leading: bool = False
    """Whether it may refer to pictures before the last key frame, so that no picture after that one refers to it."""


class IncompletePicture(ValueError):
    """The first slice of a packet is not the first slice of a picture."""


def iterate_nal_units(packet: bytes) -> Iterator[memoryview]:
    """Yield the NAL units of the Annex B `packet`, without their start codes."""
    end = packet.find(START_CODE)
    while end >= 0:
        start = end + len(START_CODE)
        end = packet.find(START_CODE, start)
        if nal_unit := memoryview(packet)[start : end if end >= 0 else None]:
            yield nal_unit


class BitReader:
    """Reads the start of `payload`, a NAL unit without its header. Reading past its end raises `ValueError`."""

    def __init__(self, payload: memoryview) -> None:
        content = bytes(payload[:_MAX_HEADER_BYTES]).replace(b"\0\0\3", b"\0\0")
        self._bits = int.from_bytes(content, "big")
        self._remaining_count = 8 * len(content)

    def read_bits(self, count: int) -> int:
        """Return the next `count` bits as an unsigned integer."""
        if count > self._remaining_count:
            raise ValueError("a header is truncated")
        self._remaining_count -= count
        value = self._bits >> self._remaining_count
        self._bits ^= value << self._remaining_count
        return value

    def read_unsigned(self, max_value: int = 2**32) -> int:
        """Return the next ue(v) code. Raise `ValueError` if it exceeds `max_value`."""
        zero_count = self._remaining_count - self._bits.bit_length()
        value = self.read_bits(2 * zero_count + 1) - 1
        if value > max_value:
            raise ValueError("a header field is out of range")
        return value

    def read_signed(self) -> int:
        """Return the next se(v) code."""
        code = self.read_unsigned()
        return (code + 1) // 2 if code % 2 else -(code // 2)

    def skip_codes(self, count: int) -> None:
        """Skip `count` ue(v) or se(v) codes."""
        for _ in range(count):
            self.read_unsigned()
