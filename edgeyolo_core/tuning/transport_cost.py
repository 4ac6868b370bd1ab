"""An estimate of the time that a camera driver and DDS need for each raw frame, from the memory bandwidth."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from edgeyolo_core.common.timing import measure_median_ms

# Publishing and receiving a frame takes as much CPU time as this many copies of it. It is fitted to the rate that
# benchmarks/tuned_node.py delivers with Fast DDS's shared memory, at 1920x1080 and 60 Hz.
_EQUIVALENT_COPY_COUNT = 12
# Larger than a CPU's cache.
_BUFFER_BYTES = 64_000_000
_COPY_DURATION_S = 0.05


def add_transport_time(period_s: float, frame_bytes: int, is_asynchronous: bool) -> float:
    """Return a node's frame period, from that of its pipeline alone, `period_s`, for frames of `frame_bytes`.

    A CPU backend occupies all cores, so the transport delays it. If the backend `is_asynchronous`, the accelerator, the
    publisher and the subscriber run in parallel.
    """
    transport_s = _EQUIVALENT_COPY_COUNT * frame_bytes / _measure_copy_bytes_per_s()
    return max(period_s, transport_s / 2) if is_asynchronous else period_s + transport_s


@lru_cache(maxsize=None)
def _measure_copy_bytes_per_s() -> float:
    source, destination = np.ones((2, _BUFFER_BYTES), np.uint8)
    copy_ms = measure_median_ms({"copy": lambda: np.copyto(destination, source)}, _COPY_DURATION_S)["copy"]
    return 1000 * _BUFFER_BYTES / copy_ms
