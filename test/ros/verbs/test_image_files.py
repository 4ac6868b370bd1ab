"""The verbs on EXIF-rotated, extremely shaped and oversized images."""

import json
import os

import cv2
import numpy as np
import pytest
from PIL import Image

from edgeyolo_ros.cli import main
from fixtures.bags import create_image_message, write_bag, write_camera_bag
from fixtures.images import create_files_declaring_size, encode_with_orientation
from fixtures.memory_limit import run_with_memory_limit
from fixtures.spot_model import RED, create_spot_image

CPU_BACKEND_FLAGS = ("--backend", "onnxruntime")
SCENE = Image.fromarray(create_spot_image((640, 384), [(20, 10, RED)])[..., ::-1])


def run_cli(*arguments):
    return main(list(map(str, arguments)))


def test_detect_label_and_eval_agree_on_exif_rotated_images(spot_model, tmp_path):
    images = tmp_path / "data/images/val"
    labels = tmp_path / "data/labels/val"
    for directory in (images, labels):
        directory.mkdir(parents=True)
    names = {"é 1.PNG": ("PNG", 6), os.fsdecode(b"\xe9 2.jpg"): ("PNG", 7), "3.tif": ("TIFF", 8), "4.png": ("PNG", 1)}
    for name, (image_format, orientation) in names.items():
        (images / name).write_bytes(encode_with_orientation(image_format, orientation, SCENE))
    assert (
        run_cli(
            "detect",
            spot_model,
            images,
            "--json",
            tmp_path / "a.jsonl",
            "--out",
            tmp_path / "annotated",
            *CPU_BACKEND_FLAGS,
        )
        == 0
    )
    lines = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    detections_by_file = {line["source"]: line["detections"] for line in lines}
    assert detections_by_file == dict.fromkeys(names, detections_by_file["4.png"])
    assert set(os.listdir(tmp_path / "annotated")) == set(names)

    left, top, right, bottom = detections_by_file["4.png"][0]["xyxy"]
    assert run_cli("label", spot_model, images, "--out", tmp_path / "labeled", *CPU_BACKEND_FLAGS) == 0
    (box,) = json.loads((tmp_path / "labeled/annotations/instances_default.json").read_text())["annotations"]
    assert box["bbox"] == pytest.approx([left, top, right - left, bottom - top], abs=0.02)

    label = f"0 {(left + right) / 1280} {(top + bottom) / 768} {(right - left) / 640} {(bottom - top) / 384}"
    for name in names:
        (labels / name).with_suffix(".txt").write_text(label)
    (tmp_path / "data/data.yaml").write_text("val: images/val\nnames: [red]\n")
    assert (
        run_cli("eval", spot_model, "--data", tmp_path / "data", "--json", tmp_path / "scores.json", *CPU_BACKEND_FLAGS)
        == 0
    )
    assert json.loads((tmp_path / "scores.json").read_text())["overall"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize("size_wh", [(1, 60_000), (60_000, 1), (1, 1)])
def test_detect_tracks_tiles_and_annotates_extreme_frame_shapes(spot_model, tmp_path, size_wh):
    bag = write_camera_bag(tmp_path / "bag", [np.full((*size_wh[::-1], 3), RED, np.uint8)] * 2)
    options = ("--track", "--tile", 8192, "--size", "64x64", "--batch", 1)
    assert run_cli("detect", spot_model, bag, "--out", tmp_path / "annotated", *options, *CPU_BACKEND_FLAGS) == 0
    assert [cv2.imread(str(file)).shape[1::-1] for file in (tmp_path / "annotated").iterdir()] == [size_wh] * 2


@pytest.mark.parametrize("verb", ["detect", "dataset"])
def test_oversized_images_of_every_format_are_rejected_under_memory_limit(spot_model, tmp_path, verb):
    images = tmp_path / "images"
    images.mkdir()
    (tmp_path / "labels").mkdir()
    (tmp_path / "data.yaml").write_text("train: images\nnames: [red]\n")
    bombs = create_files_declaring_size(16_000)
    for index, (name, content) in enumerate(bombs.items()):
        (images / f"{index}{name}").write_bytes(content)
    arguments = (spot_model, images, *CPU_BACKEND_FLAGS) if verb == "detect" else (tmp_path,)
    result = run_with_memory_limit(verb, *arguments, max_memory_bytes=600 << 20)
    assert (result.returncode, (result.stdout + result.stderr).count("is 16000x16000, but the maximum")) == (
        1,
        len(bombs),
    )


def test_detect_skips_only_oversized_frame_in_bag(spot_model, tmp_path, caplog, capsys):
    messages = [create_image_message(create_spot_image(), index, as_jpeg=True) for index in range(2)]
    messages[0].data = np.frombuffer(create_files_declaring_size(16_000)["a.jpg"], np.uint8)
    assert (
        run_cli(
            "detect",
            spot_model,
            write_bag(tmp_path / "bag", [{"/image": message} for message in messages]),
            *CPU_BACKEND_FLAGS,
        )
        == 1
    )
    assert "is 16000x16000, but the maximum" in caplog.text
    assert capsys.readouterr().out.startswith("bag #1: ")
