import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import cv2
import pytest

pytest.importorskip("faster_coco_eval")

from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.datasets.origin import format_origin
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_ros.cli import main
from fixtures.datasets import create_coco_content, write_files, write_shapes_dataset
from fixtures.nvidia import ONLY_TENSORRT_8, get_fake_tensorrt_pythonpath
from fixtures.spot_model import create_spot_image
from fixtures.waiting import wait_until


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_eval(model, data, *options):
    arguments = ["eval", str(model), "--data", str(data), "--json", "s.json", "--backend", "onnxruntime"]
    assert main([*arguments, *options]) == 0
    with open("s.json") as file:
        return json.load(file)


def test_dataset_prints_summary_and_writes_coco_and_preview(tmp_path, capsys):
    write_shapes_dataset(tmp_path / "d", train=5, val=3)
    assert main(["dataset", "d", "--coco", "all.json", "--preview", "p.png", "size=128x64", "window=1"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"d: YOLO, 2 classes", "Images 5 3", "red square 5 3", "8 to 32 px 10 6"} <= set(lines)
    coco = json.loads((tmp_path / "all.json").read_text())
    assert [image["id"] for image in coco["images"]] == list(range(1, 9))
    assert len(coco["annotations"]) == 16
    assert cv2.imread("p.png").shape == (4 * 70, 4 * 134, 3)


def test_dataset_lists_every_error_and_fails(tmp_path, capsys):
    write_files(
        write_shapes_dataset(tmp_path / "d"), {"labels/train/0.txt": "9 0.5 0.5 0.1 0.1\n" * 30, "images/val/0.png": ""}
    )
    assert main(["dataset", "d", "--coco", "all.json"]) == 1
    output = capsys.readouterr()
    assert "0.txt, line 30: class 9" in output.out
    assert "0.png is truncated" in output.out
    assert "31 in total" in output.err
    assert not (tmp_path / "all.json").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ("d", "--coco", "d/all.json"),
        ("d", "--preview", "d/preview.png"),
        ("d/train.json", "--preview", "d/images/1.jpg"),
        ("d/train.json", "--coco", "d/val.json"),
    ],
)
def test_dataset_rejects_output_inside_dataset(tmp_path, capsys, arguments):
    files = {"train.json": create_coco_content([]), "val.json": create_coco_content([]), "images/1.jpg": (100, 100)}
    before = {path: path.read_bytes() for path in write_files(tmp_path / "d", files).rglob("*.*")}
    assert main(["dataset", *arguments]) == 1
    assert "is in the dataset" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in (tmp_path / "d").rglob("*.*")} == before


def test_eval_lists_unmatched_classes(spot_model, tmp_path, capsys):
    content = create_coco_content(
        [{"bbox": [270, 155, 100, 50]}, {"bbox": [0, 0, 9, 9], "category_id": 8}], [(5, "red"), (8, "cone")]
    )
    content["images"][0].update(width=640, height=360, file_name="1.png")
    write_image(write_files(tmp_path / "d", {"labels.json": content}) / "1.png", create_spot_image())
    assert run_eval(spot_model, "d", "--results", "r.json")["overall"]["AP"] == pytest.approx(100)
    output = capsys.readouterr().out
    assert "Not evaluated, because only the model has them: blue, green." in output
    assert "only the dataset has them: cone." in output
    assert [result["category_id"] for result in json.loads((tmp_path / "r.json").read_text())] == [5]
    run_eval(spot_model, "d", "--classes", "red")
    assert "Not evaluated" not in capsys.readouterr().out


@pytest.mark.parametrize(("is_training_data", "expected_object_count"), [(True, 1), (False, 2)])
def test_eval_excludes_training_images_without_val_split(
    tmp_path, fixed_size_model, is_training_data, expected_object_count
):
    convert_model(fixed_size_model, "m.onnx", classes=("red square", "b", "c"))
    model = ModelFile.read(tmp_path / "m.onnx")
    data = write_shapes_dataset(tmp_path / "d", train=2, val=0)
    if is_training_data:
        graph = model.to_onnx(None)
        graph.metadata_props[0].value = replace(model.info, origin=format_origin("x", read_dataset(data))).to_json()
        (tmp_path / "m.onnx").write_bytes(graph.SerializeToString())
    assert run_eval("m.onnx", data.rename("renamed"))["by_class"][0]["objects"] == expected_object_count


def test_eval_gives_yolox_nano_reference_ap(shared_directory, yolox_nano):
    metrics = run_eval(yolox_nano, shared_directory / "data/coco/annotations/instances_val.json")
    (person,) = (item for item in metrics["by_class"] if item["name"] == "person")
    assert [metrics["overall"]["AP"], metrics["overall"]["AP50"]] == pytest.approx([28.3, 44.3], abs=0.5)
    assert [person["ap"], person["ap50"]] == pytest.approx([38.3, 69.4], abs=1)


def test_eval_gives_starter_minimum_ap50(shared_directory):
    assert run_eval("starter", shared_directory / "data/coco/annotations/instances_val.json")["overall"]["AP50"] >= 59


def test_eval_opens_only_images_of_evaluated_split(fixed_size_model, tmp_path, capsys):
    convert_model(fixed_size_model, "m.onnx", classes=("red square", "b", "c"))
    write_files(write_shapes_dataset(tmp_path / "d", train=2, val=3), {"images/train/0.png": ""})
    assert run_eval("m.onnx", "d")["by_class"][0]["objects"] == 3
    assert main(["eval", "m.onnx", "--data", "d", "--split", "train"]) == 1
    assert "0.png is truncated" in capsys.readouterr().err


@ONLY_TENSORRT_8
def test_sigint_cancels_engine_build_in_eval(fake_gpu, spot_model, cache_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_BUILD_S", "20")
    images = {f"d/{index}.jpg": (640, 96) for index in range(8)}
    write_files(tmp_path, {"d/classes.txt": "red", **images, **{f"d/{index}.txt": "" for index in range(8)}})
    command = [sys.executable, "-m", "edgeyolo_ros", "eval", spot_model, "--data", "d"]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": get_fake_tensorrt_pythonpath()}) as process:
        wait_until(fake_gpu.list_builds)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, list(cache_directory.rglob("*.engine"))) == (130, [])
