"""Kills a Fast DDS process without leaking its shared-memory segments."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

# Only a segment's owner keeps this lock file open.
_SEGMENT_LOCK_PATTERN = re.compile(r"(/dev/shm/fast(?:rtps|dds)_[0-9a-f]+)_el")


def kill_and_remove_segments(process: subprocess.Popen[bytes]) -> None:
    """Kill `process` and unlink its Fast DDS segments, which would otherwise stay in /dev/shm until reboot."""
    if process.poll() is not None:
        return
    # Suspend the process first, so that it cannot create a segment after the segments have been listed.
    process.send_signal(signal.SIGSTOP)
    paths: list[str] = []
    with suppress(OSError):
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            if match := _SEGMENT_LOCK_PATTERN.fullmatch(os.readlink(descriptor)):
                paths += match.group(0, 1)
    process.kill()
    for path in paths:
        Path(path).unlink(missing_ok=True)
    process.wait()
