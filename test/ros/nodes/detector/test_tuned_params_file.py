import shutil

import pytest

pytest.importorskip("rclpy")

from edgeyolo_core.common.params_format import format_params_file
from edgeyolo_ros.cli import main
from edgeyolo_ros.launch_support.arguments import DRONE
from edgeyolo_ros.launch_support.plan import ParentScope, plan_nodes
from fixtures.rcl_parameters import open_rclpy_reader
from fixtures.ros import create_frame, publish_until, unpack_detection
from fixtures.spot_model import BOX
from fixtures.tuning import write_spot_dataset


def test_rclpy_reads_formatted_parameters_unchanged(tmp_path):
    parameters = {"model": '/a: #b/"é\\\n\x85🚁' + " c" * 99, "classes": ["y", "1e3", "007"], "tile": 0, "f": 0.25}
    (tmp_path / "p.yaml").write_bytes(format_params_file(parameters).encode())
    with open_rclpy_reader("detector", "/robot") as read_parameters:
        assert read_parameters(tmp_path / "p.yaml") == parameters


def test_node_and_launch_plan_use_tuned_file_from_another_directory(harness, spot_model, tmp_path, monkeypatch):
    directory = write_spot_dataset(tmp_path / "robot é/data").parent
    shutil.copy(spot_model, directory / "m 1.onnx")
    monkeypatch.chdir(directory)
    flags = "--data data --camera 640x360 --rate 0.01 --seconds 0 --backend onnxruntime -o p.yaml"
    assert main(["tune", "m 1.onnx", *flags.split()]) == 0
    monkeypatch.undo()
    params_path = str(directory / "p.yaml")
    # The file overrides the tiles of this launch file's preset.
    assert plan_nodes(DRONE, {"params_file": params_path}, ParentScope())["detector"].parameters["tile"] == 0
    harness.wait_until_running(harness.start_node("detector", "--params-file", params_path))
    publish_until(lambda: harness.results, harness.create_publisher(), create_frame(1))
    (detection,) = harness.results[0].detections
    assert unpack_detection(detection).xyxy == pytest.approx(BOX)
