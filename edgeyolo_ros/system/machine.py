"""Describes the hardware that a benchmark runs on."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

from edgeyolo_ros.system.jetson import BoardInfo


def describe_machine() -> str:
    """Return a Jetson's name and power mode, or else the processor's name and the number of usable cores."""
    board = BoardInfo.from_system()
    if board.is_jetson:
        return f"{board.name}, power mode {board.power_mode or 'unknown'}"
    name_match = re.search(r"^model name\s*: *(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    core_count = len(os.sched_getaffinity(0))
    return (
        f"{core_count} {'cores' if core_count > 1 else 'core'} of {name_match[1] if name_match else platform.machine()}"
    )
