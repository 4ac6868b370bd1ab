"""Interleaved timing of several operations."""

from __future__ import annotations

import time
from typing import Callable, Mapping

import numpy as np


def measure_median_ms(
    operations: Mapping[str, Callable[[], object]], duration_s: float, min_rounds: int = 3
) -> dict[str, float]:
    """Return the median milliseconds of each of `operations`, interleaved for `duration_s` to equalize system load."""
    samples_s: dict[str, list[float]] = {name: [] for name in operations}
    deadline = time.perf_counter() + duration_s
    round_count = 0
    while round_count < min_rounds or time.perf_counter() < deadline:
        round_count += 1
        for name, operation in operations.items():
            start_time = time.perf_counter()
            operation()
            samples_s[name].append(time.perf_counter() - start_time)
    return {name: float(np.median(samples)) * 1000 for name, samples in samples_s.items()}
