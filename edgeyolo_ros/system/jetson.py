"""Detects a Jetson board, its JetPack version and its power mode."""

from __future__ import annotations

import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FILESYSTEM_ROOT = Path("/")

# A board records only its Linux for Tegra (L4T) release, not its JetPack version.
_JETPACK_BY_L4T_RELEASE = {
    "35.1.0": "5.0.2",
    "35.2.1": "5.1",
    "35.3.1": "5.1.1",
    "35.4.1": "5.1.2",
    "35.5.0": "5.1.3",
    "35.6.0": "5.1.4",
    "35.6.1": "5.1.5",
    "35.6.2": "5.1.5",
    "36.3.0": "6.0",
    "36.4.0": "6.1",
    "36.4.3": "6.2",
    "36.4.4": "6.2.1",
}
# The fallback for releases that are not listed above.
_JETPACK_BY_L4T_MAJOR = {"32": "4", "34": "5.0", "35": "5", "36": "6", "38": "7", "39": "7"}


@dataclass(frozen=True)
class BoardInfo:
    """The identity of this machine. An unknown field is "". A container may expose only one of `name` and `l4t`.

    Attributes:
        name: The device tree's model name, such as "Jetson-AGX".
        l4t: The Linux for Tegra release, such as "35.4.1".
        power_mode: The nvpmodel power mode, such as "MAXN".
    """

    name: str
    l4t: str
    power_mode: str

    @classmethod
    def from_system(cls) -> BoardInfo:
        """Read the device tree and /etc/nv_tegra_release, and run `nvpmodel`. This works on any machine."""
        release = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", _read_system_file("etc/nv_tegra_release"))
        return cls(
            name=_read_system_file("proc/device-tree/model").strip("\0\n"),
            l4t=".".join(release.groups()) if release else "",
            power_mode=_query_power_mode(),
        )

    @property
    def is_jetson(self) -> bool:
        """Whether `l4t` or `name` identifies a Jetson."""
        return bool(self.l4t or re.search("Jetson|Xavier|Orin", self.name))

    @property
    def jetpack(self) -> str:
        """The JetPack version that corresponds to `l4t`, as precisely as it is known, or "unknown"."""
        l4t_major = self.l4t.partition(".")[0]
        return _JETPACK_BY_L4T_RELEASE.get(self.l4t) or _JETPACK_BY_L4T_MAJOR.get(l4t_major, "unknown")


def _read_system_file(relative_path: str) -> str:
    with suppress(OSError):
        return (FILESYSTEM_ROOT / relative_path).read_text(errors="replace")
    return ""


def _query_power_mode() -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        output = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=10).stdout
        if match := re.search(r"NV Power Mode: *(\S+)", output):
            return match[1]
    return ""
