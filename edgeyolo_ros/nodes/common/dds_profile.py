"""The default Fast DDS transport profile of the nodes, applied unless the user has configured transports."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from edgeyolo_ros.common.package_share import find_share_file

# Fast DDS 2 (up to Jazzy) reads the first of each pair, and Fast DDS 3 (from Kilted) the second.
PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
_DEFAULT_PROFILE_FILES = ("DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml")
_SHARED_MEMORY_DIRECTORY = "/dev/shm"
# Fast DDS's default shared-memory segment size, which is less than one frame.
_MIN_SEGMENT_BYTES = 512 << 10
# Holds two 4K frames.
_IMAGE_SEGMENT_BYTES = 64 << 20
# Holds 10,000 detections.
_MESSAGE_SEGMENT_BYTES = 4 << 20

# A 4K frame is 380 fragments, and the default port_queue_capacity is only 512.
_PROFILE_TEMPLATE = """<?xml version="1.0" encoding="UTF-8"?>
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>edgeyolo_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>{segment_bytes}</segment_size>
      <port_queue_capacity>2048</port_queue_capacity>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>edgeyolo_udp</transport_id>
      <type>UDPv4</type>
      <non_blocking_send>{non_blocking_send}</non_blocking_send>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="edgeyolo" is_default_profile="true">
    <rtps>
      <userTransports><transport_id>edgeyolo_shared_memory</transport_id>{udp_transport}</userTransports>
      <useBuiltinTransports>{use_builtin_transports}</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
"""


@contextmanager
def apply_default_profile(publishes_images: bool) -> Iterator[None]:
    """Configure the DDS participant that is created in this block. Other DDS vendors ignore it.

    Args:
        publishes_images: If true, the shared-memory segment is sized for full frames. If false, UDP sends are
            non-blocking, so a congested link cannot delay the node, and reliable QoS retransmits the dropped
            datagrams. Images need blocking sends, or they would rarely arrive with all their fragments.
    """
    if _has_user_configuration():
        yield
        return
    with tempfile.NamedTemporaryFile("w", suffix=".xml") as file:
        file.write(_format_profile(publishes_images))
        file.flush()
        os.environ[_get_profile_variable()] = file.name
        try:
            yield
        finally:
            # A child process would treat the inherited variable as user configuration.
            del os.environ[_get_profile_variable()]


def format_frame_loss_hint() -> str:
    """Return a hint on configuring an image publisher so that DDS does not drop its frames."""
    profile_name = "fastdds_loopback.xml" if _is_localhost_only() else "fastdds_large_images.xml"
    profile_path = find_share_file(f"config/{profile_name}")
    return (
        "If the camera node runs on the same host and uses Fast DDS, start it with "
        f"{_get_profile_variable()}={profile_path}. Otherwise set image_transport to compressed."
    )


def _get_profile_variable() -> str:
    fast_dds_2_variable, fast_dds_3_variable = PROFILE_VARIABLES
    # Distro names are in alphabetical order of release.
    return fast_dds_3_variable if os.environ.get("ROS_DISTRO", "") >= "kilted" else fast_dds_2_variable


def _is_localhost_only() -> bool:
    discovery_range = os.environ.get("ROS_AUTOMATIC_DISCOVERY_RANGE")
    return os.environ.get("ROS_LOCALHOST_ONLY") == "1" or discovery_range in ("LOCALHOST", "OFF")


def _has_user_configuration() -> bool:
    # Kilted still accepts the older variable.
    variables = (PROFILE_VARIABLES[0], _get_profile_variable(), "FASTDDS_BUILTIN_TRANSPORTS")
    return any(map(os.environ.get, variables)) or any(Path(name).exists() for name in _DEFAULT_PROFILE_FILES)


def _format_profile(publishes_images: bool) -> str:
    # Fast DDS touches every page of the segment, which raises SIGBUS on a full tmpfs. Docker's /dev/shm is 64 MiB.
    has_directory = os.path.isdir(_SHARED_MEMORY_DIRECTORY)
    budget_bytes = shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free // 4 if has_directory else 0
    segment_bytes = min(_IMAGE_SEGMENT_BYTES if publishes_images else _MESSAGE_SEGMENT_BYTES, budget_bytes)
    # The RMW enforces localhost-only by replacing the built-in transports. A user UDP transport would bypass that.
    is_localhost_only = _is_localhost_only()
    return _PROFILE_TEMPLATE.format(
        segment_bytes=max(segment_bytes, _MIN_SEGMENT_BYTES),
        non_blocking_send=str(not publishes_images).lower(),
        udp_transport="" if is_localhost_only else "<transport_id>edgeyolo_udp</transport_id>",
        use_builtin_transports=str(is_localhost_only).lower(),
    )
