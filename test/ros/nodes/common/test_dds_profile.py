import os
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from edgeyolo_ros.nodes.common import dds_profile
from edgeyolo_ros.nodes.common.dds_profile import PROFILE_VARIABLES, apply_default_profile

FAST_DDS_2_VARIABLE, FAST_DDS_3_VARIABLE = PROFILE_VARIABLES


@pytest.fixture(autouse=True)
def _empty_dds_configuration(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in (*PROFILE_VARIABLES, "ROS_AUTOMATIC_DISCOVERY_RANGE"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("ROS_DISTRO", "humble")


def read_profile_values(path, publishes_images=True, variable=FAST_DDS_2_VARIABLE):
    with apply_default_profile(publishes_images):
        elements = ElementTree.parse(os.environ[variable]).iterfind(path, {"": "*"})
        return [element.text for element in elements]


@pytest.mark.parametrize(
    ("free_mib", "publishes_images", "expected_mib"),
    [(4000, True, 64), (4000, False, 4), (64, True, 16), (0, True, 0.5)],
)
def test_segment_size_fits_free_shared_memory(monkeypatch, free_mib, publishes_images, expected_mib):
    monkeypatch.setattr(dds_profile.shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib * 2**20))
    assert list(map(int, read_profile_values(".//segment_size", publishes_images))) == [expected_mib * 2**20]


@pytest.mark.parametrize(("name", "value"), [("ROS_LOCALHOST_ONLY", "1"), ("ROS_AUTOMATIC_DISCOVERY_RANGE", "OFF")])
def test_localhost_only_node_gets_no_udp_transport_from_profile(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert read_profile_values(".//userTransports/transport_id") == ["edgeyolo_shared_memory"]


@pytest.mark.parametrize(
    ("distro", "variable"),
    [("foxy", FAST_DDS_2_VARIABLE), ("jazzy", FAST_DDS_2_VARIABLE), ("kilted", FAST_DDS_3_VARIABLE)],
)
def test_profile_variable_follows_distro_and_is_removed_afterwards(monkeypatch, distro, variable):
    monkeypatch.setenv("ROS_DISTRO", distro)
    assert read_profile_values(".//type", variable=variable) == ["SHM", "UDPv4"]
    assert not set(PROFILE_VARIABLES) & set(os.environ)


@pytest.mark.parametrize("source", [FAST_DDS_2_VARIABLE, "FASTDDS_BUILTIN_TRANSPORTS", "DEFAULT_FASTRTPS_PROFILES.xml"])
def test_apply_default_profile_keeps_user_configuration(monkeypatch, tmp_path, source):
    if source.endswith(".xml"):
        (tmp_path / source).touch()
    else:
        monkeypatch.setenv(source, "user")
    expected = dict(os.environ)
    with apply_default_profile(True):
        assert dict(os.environ) == expected
