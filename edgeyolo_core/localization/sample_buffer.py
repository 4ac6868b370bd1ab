"""Buffers a sensor's recent samples for lookup by timestamp."""

from __future__ import annotations

from bisect import bisect_left
from typing import Generic, TypeVar

T = TypeVar("T")

_MAX_REORDER_S = 0.5


def is_backward_jump(newest_s: float, time_s: float) -> bool:
    """Return whether `time_s` is so far before `newest_s` that the clock has restarted, as when a bag loops."""
    return time_s < newest_s - _MAX_REORDER_S


class SampleBuffer(Generic[T]):
    """Keeps at most `max_samples` samples from the last `span_s` seconds, sorted by timestamp.

    Of several samples with one timestamp it keeps the first, which was taken when the clock reached that value.
    """

    def __init__(self, span_s: float, max_samples: int) -> None:
        self._span_s = span_s
        self._max_samples = max_samples
        self.clear()

    def clear(self) -> None:
        """Remove all samples."""
        self._times_s: list[float] = []
        self._samples: list[T] = []
        self._has_conflict: list[bool] = []

    def add_sample(self, time_s: float, sample: T) -> None:
        """Insert `sample` at `time_s` and evict expired samples. A backward time jump clears the buffer first."""
        if self._times_s and is_backward_jump(self._times_s[-1], time_s):
            self.clear()
        index = bisect_left(self._times_s, time_s)
        if self._times_s[index : index + 1] == [time_s]:
            self._has_conflict[index] = self._has_conflict[index] or sample != self._samples[index]
            return
        self._times_s.insert(index, time_s)
        self._samples.insert(index, sample)
        self._has_conflict.insert(index, False)
        expired_count = bisect_left(self._times_s, self._times_s[-1] - self._span_s)
        evicted_count = max(expired_count, len(self._times_s) - self._max_samples)
        del self._times_s[:evicted_count], self._samples[:evicted_count], self._has_conflict[:evicted_count]

    def is_ambiguous(self, time_s: float, max_gap_s: float) -> bool:
        """Return whether different samples have the stamp nearest to `time_s`, with no later one within `max_gap_s`.

        A later stamp bounds the time between those samples, as with a coarse clock. A constant stamp has no bound.
        """
        indices = self._find_neighbor_indices(time_s)
        if not (indices and self._has_conflict[indices[0]]):
            return False
        stamp_s, *later_s = self._times_s[indices[0] : indices[0] + 2]
        return not later_s or later_s[0] - stamp_s > max_gap_s

    def is_within_range(self, time_s: float) -> bool:
        """Return whether `time_s` is between the oldest and the newest sample. If not, a closer one may yet arrive."""
        return bool(self._times_s) and self._times_s[0] <= time_s <= self._times_s[-1]

    def find_neighbors(self, time_s: float) -> list[tuple[float, T]]:
        """Return (offset in seconds, sample) for up to one sample on each side of `time_s`, nearest first."""
        return [(self._times_s[index] - time_s, self._samples[index]) for index in self._find_neighbor_indices(time_s)]

    def _find_neighbor_indices(self, time_s: float) -> list[int]:
        next_index = bisect_left(self._times_s, time_s)
        indices = range(max(next_index - 1, 0), min(next_index + 1, len(self._times_s)))
        return sorted(indices, key=lambda index: abs(self._times_s[index] - time_s))
