"""`edgeyolo eval`: compute a model's COCO metrics (mAP) on a dataset split, and the thresholds to deploy."""

from __future__ import annotations

import argparse
import json
import threading
from pathlib import Path

from edgeyolo_core.common.atomic_write import check_writable, create_temporary_directory, write_atomically
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.datasets.dataset import Dataset, Split
from edgeyolo_core.datasets.loader import check_output_outside_dataset, read_valid_dataset
from edgeyolo_core.datasets.origin import get_holdout_version
from edgeyolo_core.evaluation.coco_metrics import (
    EVALUATION_SETTINGS,
    build_coco_results,
    compute_coco_metrics,
    match_dataset_classes,
)
from edgeyolo_core.evaluation.deployment import evaluate_deployment
from edgeyolo_core.evaluation.replay_detector import ReplayDetector
from edgeyolo_core.evaluation.report import REPORT_FILE
from edgeyolo_core.evaluation.split_detection import detect_in_split
from edgeyolo_core.evaluation.split_selection import select_unseen_split_name
from edgeyolo_core.evaluation.summary import create_json_summary, format_summary
from edgeyolo_core.export.convert import CHECKPOINT_SUFFIXES, convert_model
from edgeyolo_core.model_zoo.registry import resolve_model_path
from edgeyolo_ros.common.signals import set_event_on_signals
from edgeyolo_ros.verbs.flags import (
    StoreOnce,
    add_class_map_flag,
    add_detector_flags,
    check_json_suffix,
    get_detector_settings,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the model, dataset, split, output and detector flags to `parser`."""
    parser.add_argument("model", metavar="MODEL", help="A model file, a checkpoint or a model name.")
    parser.add_argument(
        "--data",
        required=True,
        action=StoreOnce,
        type=expand_user_path,
        help="A directory, a data.yaml, a COCO JSON or a CVAT XML file.",
    )
    add_class_map_flag(parser)
    parser.add_argument("--split", choices=("train", "val", "test"), help="The split to evaluate; default val.")
    parser.add_argument(
        "--json", metavar="FILE", type=expand_user_path, help="Also write the metrics and thresholds to this file."
    )
    parser.add_argument(
        "--report", metavar="DIR", type=expand_user_path, help=f"Write an HTML report to DIR/{REPORT_FILE}."
    )
    parser.add_argument(
        "--results", metavar="FILE", type=expand_user_path, help="Write the detections in COCO's results format."
    )
    add_detector_flags(parser, EVALUATION_SETTINGS, with_mask=False)
    # The default differs between mAP and the node, but an explicit value applies to both.
    parser.set_defaults(nms_iou=None)


def run_command(arguments: argparse.Namespace) -> int:
    """Evaluate the model, print the per-class and overall metrics, write the requested files and return 0."""
    dataset = read_valid_dataset(arguments.data, arguments.split or "val", arguments.class_map)
    _check_output_paths([path for path in (arguments.json, arguments.results) if path], dataset)
    if arguments.report:
        # Imported here, since only the report needs Jinja2.
        from edgeyolo_core.evaluation.report.page import write_report

        check_output_outside_dataset(dataset, arguments.report / REPORT_FILE)
        check_writable(arguments.report / REPORT_FILE)
    settings = get_detector_settings(arguments)
    if arguments.nms_iou is None:
        settings["nms_iou"] = EVALUATION_SETTINGS.nms_iou
    with create_temporary_directory() as temporary_directory:
        model = arguments.model
        if Path(model).suffix.lower() in CHECKPOINT_SUFFIXES:
            model = Path(temporary_directory, Path(model).with_suffix(".onnx").name)
            convert_model(resolve_model_path(arguments.model), model)
        stop = threading.Event()
        with ReplayDetector(model, stop=stop, **settings) as detector:
            evaluated_classes = detector.postprocess_settings.classes or detector.classes
            _print_unmatched_classes(
                evaluated_classes, dataset, has_class_filter=bool(detector.postprocess_settings.classes)
            )
            split_name, split = _select_split(dataset, arguments.split, detector.model.info.origin)
            with set_event_on_signals(stop):
                detections = detect_in_split(detector, split, stop)
    metrics = compute_coco_metrics(dataset, split, detections, evaluated_classes)
    deployment = evaluate_deployment(detector, detections, dataset, split_name, split, arguments.nms_iou)
    print(format_summary(metrics, deployment))
    if arguments.json:
        write_atomically(arguments.json, json.dumps(create_json_summary(metrics, deployment), indent=1).encode())
    if arguments.results:
        write_atomically(arguments.results, json.dumps(build_coco_results(dataset, split, detections)).encode())
    if arguments.report:
        print(f"\nWrote {write_report(arguments.report, Path(arguments.model).name, metrics, deployment)}.")
    return 0


def _check_output_paths(paths: list[Path], dataset: Dataset) -> None:
    for path in paths:
        check_json_suffix(path)
        check_output_outside_dataset(dataset, path)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError(f"--json and --results are both {paths[0]}. Use different paths.")


def _print_unmatched_classes(model_classes: tuple[str, ...], dataset: Dataset, has_class_filter: bool) -> None:
    matches = match_dataset_classes(model_classes, dataset)
    model_only_classes = [name for name, match in zip(model_classes, matches) if match is None]
    dataset_only_classes = [name for class_id, name in enumerate(dataset.classes) if class_id not in matches]
    if model_only_classes:
        print(f"Not evaluated, because only the model has them: {', '.join(model_only_classes)}.")
    if dataset_only_classes and not has_class_filter:
        print(f"Not evaluated, because only the dataset has them: {', '.join(dataset_only_classes)}.")


def _select_split(dataset: Dataset, name: str | None, origin: str) -> tuple[str, Split]:
    """Return the name and content of the split `name`, or by default of one that the model of `origin` has not seen."""
    is_default = name is None
    name = name or select_unseen_split_name(dataset, origin)
    if is_default and name != "val":
        description = f"all {len(dataset.splits[name])} images" if len(dataset.splits) == 1 else "the test split"
        print(f"{dataset.name} has no validation split. Evaluating {description}.")
        return name, dataset.splits[name]
    if name == "val" and "val" not in dataset.splits and "train" in dataset.splits:
        split = dataset.ensure_validation_split(get_holdout_version(origin, dataset)).splits["val"]
        print(f"{dataset.name} has no validation split. Evaluating the {len(split)} images that `train` holds out.")
        return name, split
    if name not in dataset.splits:
        raise UserError(f"{dataset.name} has no {name} split. It has: {', '.join(dataset.splits)}.")
    print(f"Evaluating the {len(dataset.splits[name])} images of {dataset.name}'s {name} split.")
    return name, dataset.splits[name]
