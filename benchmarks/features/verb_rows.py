"""The rows for each verb's start, `dataset`, `eval` and `export`."""

from __future__ import annotations

import io
import json
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Callable, Iterator

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from comparison import Comparison, Inputs, run_python, run_verb
from edgeyolo_core import Detector
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation.coco_metrics import EVALUATION_SETTINGS, build_coco_results, compute_coco_metrics
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_ros.cli import VERBS
from verb_inputs import write_dataset, write_native_checkpoint, write_official_checkpoint

_SMALL_IMAGE_COUNT = 20
_LARGE_EVALUATION_IMAGE_COUNT = 300
_LARGE_DATASET_IMAGE_COUNT = 10_000
_FLOOR_BACKEND = ("--backend", "onnxruntime")

run_reference = partial(run_python, Path(__file__).with_name("verb_floors.py"))


def generate_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    yield from _compare_start()
    yield from _compare_dataset(inputs)
    yield from _compare_eval(inputs)
    yield _compare_metrics(inputs)
    yield from _compare_export(inputs)


def _compare_start() -> Iterator[Comparison]:
    def import_modules(modules: str) -> tuple[str, Callable[[], None], str]:
        return f"`import {modules}`", partial(run_python, "-c", f"import {modules}"), "floor"

    yield Comparison("`edgeyolo --help`", partial(run_verb, "--help"), *import_modules("argparse, logging"))
    modules_by_verb = {
        "doctor": "argparse, logging",
        "models": "onnx",
        **dict.fromkeys(("dataset", "train", "search"), "cv2, yaml"),
    }
    for verb in VERBS:
        floor = import_modules(modules_by_verb.get(verb, "cv2, onnx"))
        yield Comparison(f"`{verb} --help`", partial(run_verb, verb, "--help"), *floor)
    input_side = max(ModelFile.read(STARTER_FILE).info.default_wh)
    arguments = (STARTER_FILE, input_side, SAMPLE_IMAGE_PATH)
    yield Comparison(
        "`detect`, one image",
        partial(run_verb, "detect", "starter", SAMPLE_IMAGE_PATH, *_FLOOR_BACKEND),
        "Load the network, infer once",
        partial(run_reference, "infer_images", *arguments),
        "floor",
    )
    floor = partial(run_reference, "infer_with_ros", *arguments)
    yield Comparison("`doctor`", partial(run_verb, "doctor"), "Import ROS, infer once", floor, "floor")


def _compare_dataset(inputs: Inputs) -> Iterator[Comparison]:
    for image_count in (_SMALL_IMAGE_COUNT, _LARGE_DATASET_IMAGE_COUNT):
        yolo, coco = (write_dataset(inputs, dataset_format, image_count) for dataset_format in ("YOLO", "COCO"))
        for dataset_format, directory, floor_arguments in (
            ("YOLO", yolo, ("read_yolo_dataset", yolo)),
            ("COCO", coco, ("read_coco_dataset", coco / "val/labels.json", coco / "val/images")),
        ):
            yield Comparison(
                f"`dataset`, {dataset_format}, {image_count:,} images",
                partial(run_verb, "dataset", directory),
                "Parse the labels, read image headers",
                partial(run_reference, *floor_arguments),
                "floor",
            )


def _compare_eval(inputs: Inputs) -> Iterator[Comparison]:
    (source_path,) = (inputs.data_directory / "models/yolo11n").glob("*.onnx")
    data_path = write_dataset(inputs, "YOLO", _SMALL_IMAGE_COUNT) / "data.yaml"
    yield Comparison(
        f"`eval`, YOLO11n, {_SMALL_IMAGE_COUNT} images",
        partial(run_verb, "eval", inputs.import_model("yolo11n", "ultralytics"), "--data", data_path),
        "Ultralytics' `val`",
        partial(run_reference, "evaluate_with_ultralytics", inputs.work_directory, source_path, data_path),
        "peer",
        min_rounds=2,
    )
    model_path = inputs.import_model("yolox_nano", "yolox")
    for image_count in (_SMALL_IMAGE_COUNT, _LARGE_EVALUATION_IMAGE_COUNT):
        directory = write_dataset(inputs, "COCO", image_count)
        yield Comparison(
            f"`eval`, YOLOX-Nano, {image_count} images",
            partial(run_verb, "eval", model_path, "--data", directory, *_FLOOR_BACKEND),
            "Decode, resize, infer",
            partial(run_reference, "infer_images", model_path, 416, *directory.glob("val/images/*")),
            "floor",
            min_rounds=2,
        )


def _compare_metrics(inputs: Inputs) -> Comparison:
    annotation_path = inputs.data_directory / "coco/annotations/instances_val.json"
    dataset = read_dataset(annotation_path)
    split = dataset.splits["val"]
    with Detector(inputs.import_model("yolox_nano", "yolox"), **asdict(EVALUATION_SETTINGS)) as detector:
        detections = [detector(read_split_image(split, index)) for index in range(len(split))]
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}, **json.loads(annotation_path.read_text())}
    results = build_coco_results(dataset, split, detections)

    def evaluate_with_pycocotools() -> None:
        with redirect_stdout(io.StringIO()):
            ground_truth.createIndex()
            evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
            evaluator.params.maxDets = [EVALUATION_SETTINGS.max_detections]
            evaluator.evaluate()
            evaluator.accumulate()

    evaluate = partial(compute_coco_metrics, dataset, split, detections, detector.classes)
    return Comparison(f"COCO metrics, {len(split)} images", evaluate, "pycocotools", evaluate_with_pycocotools, "peer")


def _compare_export(inputs: Inputs) -> Iterator[Comparison]:
    directory = inputs.work_directory
    output_path = directory / "exported.onnx"
    export = partial(run_verb, "export", "-o", output_path)
    # Each of Ultralytics' networks is the one with the closest FLOP count.
    for name, checkpoint_path, peer_name in (
        ("edgeyolo-nano", STARTER_FILE.with_suffix(".pt"), "yolo11n"),
        ("edgeyolo-tiny", write_native_checkpoint(inputs, "edgeyolo_tiny"), "yolo11s"),
    ):
        if not (directory / f"untrained_{peer_name}.pt").exists():
            run_reference("save_with_ultralytics", directory, peer_name)
        yield Comparison(
            f"`export`, an {name} checkpoint",
            partial(export, checkpoint_path),
            f"Ultralytics' `export` of {peer_name}",
            partial(run_reference, "export_with_ultralytics", directory, peer_name),
            "peer",
            min_rounds=2,
        )
    (yolo11n_path,) = (inputs.data_directory / "models/yolo11n").glob("*.onnx")
    yolo11n_model = inputs.import_model("yolo11n", "ultralytics")
    # Each floor runs at the size that the export verifies.
    for name, source_path, model_path, input_side, *flags in (
        ("official edgeyolo-tiny", *write_official_checkpoint(inputs, "edgeyolo_tiny"), 384),
        ("official edgeyolo", *write_official_checkpoint(inputs, "edgeyolo"), 384),
        ("YOLO11n", yolo11n_path, yolo11n_model, 640, "--from", "ultralytics"),
    ):
        yield Comparison(
            f"`export`, {name}",
            partial(export, source_path, *flags),
            "Read, run two networks once, write",
            partial(run_reference, "convert_and_verify", source_path, model_path, input_side, output_path),
            "floor",
            min_rounds=2,
        )
