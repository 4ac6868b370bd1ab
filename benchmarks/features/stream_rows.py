"""`detect` and `label` as whole commands, including their startup, on videos, bags and image directories."""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path
from typing import Iterator

from comparison import Comparison, Inputs, run_python, run_verb
from stream_inputs import create_bag, create_large_image_directory, create_small_image_directory, create_video

FLOOR_SCRIPT = Path(__file__).with_name("stream_floor.py")
PEER_SCRIPT = Path(__file__).with_name("ultralytics_peer.py")
HD, FULL_HD, UHD = (1280, 720), (1920, 1080), (3840, 2160)


def generate_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    model_path = inputs.import_model("yolox_nano", "yolox")
    directory = inputs.work_directory / "stream_output"
    json_flags = ("--json", directory / "detections.jsonl")
    video_flags = ("--out", directory / "video.mp4")
    directory_flags = ("--out", directory / "images")

    def run_in_empty_directory(run_command, *arguments: object) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        run_command(*arguments)

    def compare_with_floor(feature: str, source: Path, flags: tuple, floor_flags: tuple = ()) -> Comparison:
        verb = "label" if "label" in feature else "detect"
        return Comparison(
            feature,
            partial(run_in_empty_directory, run_verb, verb, model_path, source, "--backend", "openvino", *flags),
            "Decode, network, encode" if "--out" in floor_flags else "Decode, network",
            partial(run_in_empty_directory, run_python, FLOOR_SCRIPT, model_path, source, *floor_flags),
            "floor",
        )

    video = create_video(inputs, HD, 90)
    yield compare_with_floor("`detect --json`, 720p video, 90 frames", video, json_flags)
    yield compare_with_floor("`detect --track --out`, the same", video, ("--track", *video_flags), video_flags)
    yield compare_with_floor(
        "`detect --out`, 4K video, 15 frames", create_video(inputs, UHD, 15), video_flags, video_flags
    )
    yield compare_with_floor("`detect --json`, raw 720p bag, 60 frames", create_bag(inputs, HD, 60, False), json_flags)
    bag = create_bag(inputs, FULL_HD, 60, True)
    yield compare_with_floor("`detect --out`, JPEG 1080p bag, 60 frames", bag, directory_flags, directory_flags)
    small_images = create_small_image_directory(inputs)
    yield compare_with_floor("`detect --json`, 100 small images", small_images, json_flags, ("--dynamic",))
    large_images = create_large_image_directory(inputs)
    yield compare_with_floor(
        "`detect --out`, 16 images of 2 to 12 MP", large_images, directory_flags, (*directory_flags, "--dynamic")
    )
    label_flags = (*directory_flags, "--frames", 15)
    yield compare_with_floor(
        "`label`, 15 of 300 frames of 720p video",
        create_video(inputs, HD, 300),
        label_flags,
        (*directory_flags, "--step", 20),
    )
    yield compare_with_floor(
        "`label`, 15 of 60 frames of the JPEG bag", bag, label_flags, (*directory_flags, "--step", 4)
    )

    yolo_path = inputs.import_model("yolo11n", "ultralytics")
    source_path = inputs.data_directory / "models/yolo11n/yolo11n.onnx"
    video = create_video(inputs, HD, 20)
    yield Comparison(
        "`detect --out`, YOLO11n, 720p video, 20 frames",
        partial(run_in_empty_directory, run_verb, "detect", yolo_path, video, *video_flags),
        "Ultralytics' `predict(save=True)`",
        partial(run_in_empty_directory, run_python, PEER_SCRIPT, directory, "predict", source_path, video),
        "peer",
        min_rounds=2,
    )
