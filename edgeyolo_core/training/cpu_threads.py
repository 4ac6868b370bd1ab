"""The number of CPU threads that training uses.

torch's threads busy-wait for each other, so with more threads than free cores a step takes many times longer.
"""

from __future__ import annotations

import logging
import os
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, process_time
from typing import Iterator

import cv2
import torch

log = logging.getLogger(__name__)

_SAMPLE_INTERVAL_S = 3.0
_PROC_STAT = Path("/proc/stat")
# User, nice and system time, after the CPU's name.
_BUSY_COLUMNS = slice(1, 4)


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Set the thread count of torch and OpenCV, or keep theirs if `thread_count` is 0. Restore both on exit."""
    torch_count = torch.get_num_threads()
    opencv_count = cv2.getNumThreads()
    if thread_count:
        torch.set_num_threads(thread_count)
        cv2.setNumThreads(thread_count)
    try:
        yield
    finally:
        if torch.get_num_threads() != torch_count:
            torch.set_num_threads(torch_count)
        if thread_count:
            cv2.setNumThreads(opencv_count)


class ThreadBalancer:
    """Compares torch's thread count with the cores that other processes leave free.

    The thread count changes floating-point rounding. So it is adjusted only if `may_adjust` is set, which is for
    runs that are not reproducible anyway. Otherwise a shortage of cores is logged.
    """

    def __init__(self, may_adjust: bool) -> None:
        self._may_adjust = may_adjust
        self._max_threads = torch.get_num_threads()
        self._cores = os.sched_getaffinity(0)
        self._sampled_at_s = monotonic()
        self._other_cpu_s = self._read_other_cpu_seconds()
        self._has_logged = False

    def update_thread_count(self) -> None:
        """Sample the CPU load if the interval has elapsed, and adjust or warn. Call this between steps."""
        now_s = monotonic()
        if now_s - self._sampled_at_s < _SAMPLE_INTERVAL_S:
            return
        other_cpu_s = self._read_other_cpu_seconds()
        busy_cores = (other_cpu_s - self._other_cpu_s) / (now_s - self._sampled_at_s)
        self._sampled_at_s = now_s
        self._other_cpu_s = other_cpu_s
        thread_count = max(1, min(self._max_threads, round(len(self._cores) - busy_cores)))
        if self._may_adjust and thread_count != torch.get_num_threads():
            torch.set_num_threads(thread_count)
        if thread_count < self._max_threads and not self._has_logged:
            self._has_logged = True
            consequence = (
                f"Training uses {thread_count} thread(s) until that changes."
                if self._may_adjust
                else f"That slows {self._max_threads} threads severely: press Ctrl-C and add --resume "
                f"threads={thread_count}."
            )
            log.warning("Other processes occupy %.1f of %d cores. %s", busy_cores, len(self._cores), consequence)

    def _read_other_cpu_seconds(self) -> float:
        """Return the CPU time of other processes on this process's cores, plus a constant."""
        names = {f"cpu{core}" for core in self._cores}
        rows = map(str.split, _PROC_STAT.read_text().splitlines())
        ticks = sum(int(value) for row in rows if row and row[0] in names for value in row[_BUSY_COLUMNS])
        return ticks / os.sysconf("SC_CLK_TCK") - process_time()
