"""Test mAP after a time-limited `edgeyolo train` with default settings, for several checkouts, models and seeds.

    python benchmarks/fine_tuning.py DATA OUT --subject ../released starter --subject . yolox-nano

DATA contains `cones` (ConesAndCubes v1, in YOLO format) and `visdrone` (VisDrone2019-DET-train and -val). This checkout
builds the tasks and evaluates every model. Run the same command again after an interruption: it keeps the finished
runs, and restarts the unfinished one. Runs are timed, so keep the machine otherwise idle.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
MAX_DETECTIONS = 500


@dataclass(frozen=True)
class Task:
    """Every `val_interval`th image of `pool_split` is for validation, and the source's other split is for testing."""

    source: str
    pool_split: str
    val_interval: int
    size: str
    source_classes: dict[str, tuple[str, ...]]


TASKS = {
    "cones": Task("cones", "train", 18, "416x416", {"cone": ("cone",), "cube": ("cube",)}),
    "aerial": Task("visdrone", "val", 10, "640x640", {"person": ("pedestrian", "people"), "car": ("car", "van")}),
}


def run_verb(checkout: Path, *arguments: object) -> None:
    command = [sys.executable, "-m", "edgeyolo_ros", *map(str, arguments)]
    subprocess.run(
        command, cwd=checkout, env={**os.environ, "PYTHONPATH": str(checkout)}, stdout=sys.stderr, check=True
    )


def build_task(task: Task, data_directory: Path, directory: Path) -> None:
    """Write the train, val and test splits of `task` to `directory`, in COCO format, unless it exists."""
    if directory.exists():
        return
    staging_directory = directory.with_suffix(".partial")
    (staging_directory / "annotations").mkdir(parents=True, exist_ok=True)
    source_path = directory.with_suffix(".source.json")
    source_path.unlink(missing_ok=True)
    run_verb(CHECKOUT, "dataset", data_directory / task.source, "--coco", source_path)
    source = json.loads(source_path.read_text())
    source_ids = {category["name"]: category["id"] for category in source["categories"]}
    class_ids = {
        source_ids[name]: index for index, names in enumerate(task.source_classes.values(), 1) for name in names
    }
    pool = [image for image in source["images"] if image["split"] == task.pool_split]
    pool.sort(key=lambda image: image["file_name"])
    val_images = pool[task.val_interval // 2 :: task.val_interval]
    splits = {
        "train": [image for image in pool if image not in val_images],
        "val": val_images,
        "test": [image for image in source["images"] if image["split"] != task.pool_split],
    }
    for split, images in splits.items():
        (staging_directory / split).mkdir(exist_ok=True)
        records = {}
        for image in images:
            path = source_path.parent / image["file_name"]
            shutil.copyfile(path, staging_directory / split / path.name)
            records[image["id"]] = {key: image[key] for key in ("id", "width", "height")} | {"file_name": path.name}
        content = {
            "images": list(records.values()),
            "annotations": [
                {**annotation, "category_id": class_ids[annotation["category_id"]]}
                for annotation in source["annotations"]
                if annotation["image_id"] in records and annotation["category_id"] in class_ids
            ],
            "categories": [{"id": index, "name": name} for index, name in enumerate(task.source_classes, 1)],
        }
        (staging_directory / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    staging_directory.rename(directory)


def measure_test_ap(checkout: Path, model: str, dataset: Path, settings: list[str], directory: Path) -> float:
    """Return the test mAP of the run in `directory`. Train and evaluate it first, unless that has been done."""
    model_path = directory / "best.onnx"
    metrics_path = directory / "test.json"
    if not model_path.exists():
        # Restarted, not resumed: whatever interrupted the run may also have slowed it.
        shutil.rmtree(directory, ignore_errors=True)
        run_verb(checkout, "train", "--data", dataset, "--out", directory, "--model", model, *settings)
    if not metrics_path.exists():
        options = ("--split", "test", "--max-detections", MAX_DETECTIONS, "--json", metrics_path)
        run_verb(CHECKOUT, "eval", model_path, "--data", dataset, *options)
    return json.loads(metrics_path.read_text())["overall"]["AP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("out", metavar="OUT", type=Path)
    parser.add_argument(
        "--subject", nargs=2, action="append", required=True, metavar=("CHECKOUT", "MODEL"), help="Baseline first."
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=5)
    arguments = parser.parse_args()
    output_directory = arguments.out.resolve()
    subjects = {}
    for checkout, model in arguments.subject:
        name = re.sub(r"[^\w-]", "_", f"{Path(checkout).resolve().name}-{Path(model).stem}")
        if name in subjects:
            parser.error(f"Two subjects have the name {name}. Rename one checkout or model file.")
        subjects[name] = Path(checkout).resolve(), str(Path(model).resolve()) if Path(model).is_file() else model

    rows = [f"| Task | Subject | mAP, seeds {', '.join(map(str, arguments.seeds))} | Mean | Gain |", "|---" * 5 + "|"]
    for task_name in arguments.tasks:
        task = TASKS[task_name]
        dataset = output_directory / "tasks" / task_name
        build_task(task, arguments.data.resolve(), dataset)
        scores: dict[str, list[float]] = {name: [] for name in subjects}
        for seed in arguments.seeds:
            settings = [f"minutes={arguments.minutes:g}", f"size={task.size}", f"seed={seed}"]
            for name, (checkout, model) in subjects.items():
                directory = output_directory / name / f"{task_name}-{arguments.minutes:g}min-seed{seed}"
                scores[name].append(measure_test_ap(checkout, model, dataset, settings, directory))
        baseline_mean = statistics.mean(next(iter(scores.values())))
        for name, values in scores.items():
            mean = statistics.mean(values)
            formatted_values = ", ".join(f"{value:.1f}" for value in values)
            rows.append(f"| {task_name} | {name} | {formatted_values} | {mean:.1f} | {mean - baseline_mean:+.1f} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
