"""Only a requested download accesses the network. Each command runs in an isolated network namespace."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("rclpy")

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from fixtures.datasets import write_shapes_dataset
from fixtures.network_namespaces import NetworkNamespace
from fixtures.nvidia import create_fake_tensorrt_options

# Substrings of the opt-out variables that a shell or a CI service may have set. A typical user has none.
OPT_OUT_SUBSTRINGS = ("TELEMETRY", "DO_NOT_TRACK", "OFFLINE")


def count_connection_attempts(directory, *arguments, env=None, has_loopback=False):
    """Run `edgeyolo ARGUMENTS`. Return the count of its TCP connects and unroutable packets, and its result."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name != "CI" and not any(substring in name for substring in OPT_OUT_SUBSTRINGS)
    }
    environment = {**inherited, "HOME": str(directory), "EDGEYOLO_CACHE": str(directory / "cache"), **(env or {})}
    with NetworkNamespace() as namespace:
        if not has_loopback:
            namespace.run_ip_command("link set lo down")
            namespace.run_ip_command("address flush lo")
        command = [*namespace.command_prefix, sys.executable, "-m", "edgeyolo_ros", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=directory, env=environment)
        counters = namespace.read_snmp_counters()
    return sum(counters[name] for name in ("IpOutNoRoutes", "Ip6OutNoRoutes", "TcpActiveOpens")), result


def assert_no_network_access(directory, *arguments, **options):
    attempt_count, result = count_connection_attempts(directory, *arguments, **options)
    assert (attempt_count, result.returncode) == (0, 0), result.stderr


def test_count_connection_attempts_detects_model_download(tmp_path):
    mirror = {"EDGEYOLO_MIRROR": "http://127.0.0.1:9"}
    attempt_count, result = count_connection_attempts(tmp_path, "detect", "yolox-nano", SAMPLE_IMAGE_PATH, env=mirror)
    assert attempt_count > 0
    assert "127.0.0.1:9" in result.stderr


def test_demo_uses_only_dds_on_loopback(tmp_path):
    assert_no_network_access(tmp_path, "demo", "--seconds", 1, has_loopback=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["models"],
        ["detect", "starter", SAMPLE_IMAGE_PATH],
        ["label", "starter", SAMPLE_IMAGE_PATH.parent, "--out", "labeled"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_runtime_verb_does_not_access_network(tmp_path, arguments):
    assert_no_network_access(tmp_path, *arguments)


def test_build_does_not_access_network(tmp_path, spot_model):
    environment = create_fake_tensorrt_options(tmp_path)["env"]
    assert_no_network_access(tmp_path, "build", spot_model, "--camera", "640x360", env=environment)


def test_train_and_eval_do_not_access_network(tmp_path):
    data = write_shapes_dataset(tmp_path / "data")
    assert_no_network_access(tmp_path, "train", "--data", data, "--out", "run", "size=64x64", "epochs=1", "device=cpu")
    assert_no_network_access(tmp_path, "eval", "run/best.onnx", "--data", data, "--backend", "openvino")
