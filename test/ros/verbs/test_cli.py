import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_zoo.registry import STARTER_FILE, get_cached_model_path
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_ros.cli import VERBS, main
from edgeyolo_ros.common.package_share import resolve_recipe_path
from fixtures.datasets import write_files
from fixtures.paths import ROOT
from fixtures.spot_model import create_spot_image


def run_without_modules(modules, *arguments):
    program = f"import sys; sys.modules.update(dict.fromkeys({modules})); import edgeyolo_ros.__main__"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


run_without_ros_or_torch = partial(run_without_modules, ["rclpy", "sensor_msgs", "vision_msgs", "cv_bridge", "torch"])


@pytest.mark.parametrize("verb", VERBS)
def test_verb_help_works_without_ros_or_torch(verb):
    assert f"usage: edgeyolo {verb}" in run_without_ros_or_torch(verb, "--help").stdout


def test_without_ros_detect_works_and_node_reports_missing_rclpy(spot_model, tmp_path):
    write_image(tmp_path / "a.png", create_spot_image())
    assert run_without_ros_or_torch("detect", spot_model, tmp_path / "a.png").stdout == "a.png: 1 red\n"
    node_result = run_without_ros_or_torch("detector")
    assert node_result.returncode == 1
    assert node_result.stderr.startswith("edgeyolo detector: rclpy is not installed. Source your ROS 2")


@pytest.mark.parametrize(
    ("module", "arguments", "hint"),
    [
        ("faster_coco_eval", ["eval"], "`data` extra: .* -m pip install 'faster-coco-eval>="),
        ("rosbags", ["detect", "starter", "drive.mcap"], "`bags` extra: .* -m pip install 'rosbags>="),
        (
            "openvino",
            ["detect", "starter", SAMPLE_IMAGE_PATH, "--backend", "openvino"],
            "`openvino` extra: .* 'openvino>=",
        ),
        ("torch", ["export", STARTER_FILE.with_suffix(".pt"), "-o", "m.onnx"], "`torch` extra"),
        ("torch", ["train", "--data", ".", "--out", "run", "--recipe", "edgeyolo_coco"], "`train` extra"),
        ("onnx", ["models"], "-m pip install onnx"),
    ],
)
def test_missing_package_error_includes_install_command(module, arguments, hint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "drive.mcap").touch()
    message = run_without_modules([module], *arguments).stderr
    assert re.match(f"edgeyolo {arguments[0]}: .*{module}.* not installed.*{hint}", message)
    # Without this pin, pip could shadow the NumPy 1 that the system's ROS and OpenCV are compiled against.
    assert ("'numpy<2'" in message) == (numpy.__version__.startswith("1.") and "pip install" in message)


@pytest.mark.parametrize("recipe_name", ["starter", "starter.yaml", "training/starter.yaml"])
def test_resolve_recipe_path_prefers_local_file_over_packaged_recipe(recipe_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_recipe_path(recipe_name) == ROOT / "training/starter.yaml"
    assert resolve_recipe_path(f"mine/{recipe_name}") == Path("mine", recipe_name)
    write_files(tmp_path, {recipe_name: "epochs: 1"})
    assert resolve_recipe_path(recipe_name).samefile(tmp_path / recipe_name)


def test_misspelled_verb_gets_suggestion(capsys):
    assert main(["exprot"]) == 1
    assert "Did you mean 'export'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["--help"], "usage: edgeyolo VERB"), (["doctor", "--help"], "usage: edgeyolo doctor")],
)
def test_help_and_doctor_start_without_numpy_or_onnx(arguments, expected):
    assert expected in run_without_modules(["numpy", "onnx", "cv2"], *arguments).stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("detect starter a.jpg --conf 0.5", "flag --conf. Did you mean '--score'?"),
        ("detect --conf 0.5 --iou 0.3 starter a.jpg", "flag --iou. Did you mean '--nms-iou'?"),
        ("detect starter a.jpg --scroe 0.5", "flag --scroe. Did you mean '--score'?"),
        ("detect --weights m.onnx a.jpg", "flag --weights. Did you mean 'MODEL'?"),
        ("label starter a.mp4 --out data --imgsz=640", "flag --imgsz. Did you mean '--size'?"),
        ("eval starter --data data --iou 0.6", "flag --iou. Did you mean '--nms-iou'?"),
        ("export starter -o m.onnx --half", "flag --half. Did you mean '--precision'?"),
        ("build --imgsz 640", "flag --imgsz. Did you mean '--size'?"),
        ("bench --imgsz 640", "flag --imgsz. Did you mean '--size'?"),
        ("demo --weights m.onnx", "flag --weights. Did you mean '--model'?"),
        ("dataset data --imgsz 640", "flag --imgsz. Did you mean 'size=VALUE'?"),
        ("train --data data --out run --lr 0.1", "flag --lr. Did you mean 'rate=VALUE'?"),
        ("search --data data --out run --epochs 3", "flag --epochs. Did you mean 'epochs=VALUE'?"),
        ("models --conf 0.5", "unrecognized flag --conf."),
        ("doctor extra", "unrecognized arguments: extra"),
    ],
)
def test_unknown_argument_is_usage_error_with_suggestion_if_one_matches(command, expected, capsys):
    with pytest.raises(SystemExit) as raised:
        main(command.split())
    assert raised.value.code == 2
    assert capsys.readouterr().err.rstrip().endswith(expected)


def test_models_marks_cached_models(cache_directory, capsys):
    get_cached_model_path("yolox-s").parent.mkdir(parents=True)
    get_cached_model_path("yolox-s").touch()
    assert main(["models"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if line.endswith(" cached")] == ["yolox-s"]


def test_models_lists_networks_with_published_ap_without_torch():
    table = run_without_ros_or_torch("models").stdout.split("PUBLISHED COCO AP")[1]
    assert "ppyoloe-s 640x640 7,918,060 17.3 43.0" in [" ".join(line.split()) for line in table.splitlines()]


def test_class_name_is_escaped_on_ascii_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    write_files(tmp_path, {"classes.txt": "c\u00f4ne", "1.jpg": (9, 9), "1.txt": ""})
    assert "c\\xf4ne" in run_without_ros_or_torch("dataset", tmp_path).stdout
