"""Matches messages of different topics by their header stamps."""

from __future__ import annotations

from typing import Any, Generic, Sequence, TypeVar

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.localization.sample_buffer import SampleBuffer
from edgeyolo_core.ros_messages.fields import get_stamp_ns

T = TypeVar("T")

_MAX_INDEXED_MESSAGES = 1000
_STAMP_HINT = "The publisher must stamp each message with its acquisition time."


class MessagePending(Exception):
    """A matching message has not arrived yet, so the caller should retry later."""


def create_missing_input_error(message: str, may_wait: bool) -> MessagePending | BadFrame:
    """Return the exception for a missing input, which `message` describes.

    It is MessagePending while the caller `may_wait`, and then BadFrame.
    """
    return MessagePending(message) if may_wait else BadFrame(message)


class StampIndex(Generic[T]):
    """Recent values by exact stamp, for topics that copy the image's header."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def add(self, header: Any, value: T) -> None:
        """Store `value` under the stamp of `header`, replacing any previous value. Evict the oldest entry if full."""
        stamp_ns = get_stamp_ns(header)
        # Removing the key first moves a stamp that recurs, as in a looping bag, to the end of the eviction order.
        self._values.pop(stamp_ns, None)
        self._values[stamp_ns] = value
        if len(self._values) > _MAX_INDEXED_MESSAGES:
            del self._values[next(iter(self._values))]

    def get(self, header: Any) -> T | None:
        """Return the value with the stamp of `header`, or None."""
        return self._values.get(get_stamp_ns(header))


class StampValidator:
    """Detects messages on `topic` whose stamp cannot be the acquisition time of their image."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._first_message_with_stamp: Any = None

    def find_error(self, message: Any) -> BadFrame | None:
        """Return an error if the stamp of `message` is 0 or repeats that of a different message, and otherwise None.

        Call this once for each message, in order of arrival. An exact duplicate is valid.
        """
        if not get_stamp_ns(message.header):
            return BadFrame(f"The stamp on {self._topic} is 0, so no depth image or pose matches it. {_STAMP_HINT}")
        previous = self._first_message_with_stamp
        if previous is None or previous.header.stamp != message.header.stamp:
            self._first_message_with_stamp = message
        elif message != previous:
            return BadFrame(f"Different messages on {self._topic} have the same stamp. {_STAMP_HINT}")
        return None


def get_stamp_s(header: Any) -> float:
    """Return the stamp of `header` in seconds."""
    return get_stamp_ns(header) / 1e9


def find_neighbors(
    buffer: SampleBuffer[T], image_header: Any, may_wait: bool, max_gap_s: float, description: str
) -> list[tuple[float, T]]:
    """Return the samples on either side of the image's stamp as (offset in seconds, sample), nearest first.

    Args:
        buffer: The samples to search.
        image_header: The header of the image.
        may_wait: Whether the caller can retry later.
        max_gap_s: Passed to `SampleBuffer.is_ambiguous`.
        description: Names a sample in error messages, such as "pose on /pose".

    Raises:
        MessagePending: `may_wait` is true, and the stamp is outside the buffer or the nearest sample is ambiguous.
        BadFrame: `may_wait` is false, and the nearest sample has the same stamp as a different one.
    """
    time_s = get_stamp_s(image_header)
    is_ambiguous = buffer.is_ambiguous(time_s, max_gap_s)
    if may_wait and (is_ambiguous or not buffer.is_within_range(time_s)):
        raise MessagePending
    if is_ambiguous:
        raise BadFrame(f"The nearest {description} has the same stamp as a different one. {_STAMP_HINT}")
    return buffer.find_neighbors(time_s)


def select_nearest_sample(
    neighbors: Sequence[tuple[float, T]], may_wait: bool, max_skew_s: float, description: str, hint: str
) -> T:
    """Return the sample closest in time from the result of `find_neighbors`.

    `description` names a sample in error messages, and `hint` ends the message about an excessive offset.

    Raises:
        MessagePending: The offset exceeds `max_skew_s`, and `may_wait` is true.
        BadFrame: `neighbors` is empty, or the offset exceeds `max_skew_s` and `may_wait` is false.
    """
    if not neighbors:
        raise BadFrame(f"No {description} has been received. Remap the topic.")
    offset_s, sample = neighbors[0]
    if abs(offset_s) > max_skew_s:
        # Even between two samples, a nearer one may still arrive out of order.
        raise create_missing_input_error(
            f"The nearest {description} is {abs(offset_s):.3f} s {'newer' if offset_s > 0 else 'older'} than the "
            f"image. Check that its publisher is running and uses the same clock. {hint}",
            may_wait,
        )
    return sample
