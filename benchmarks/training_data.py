"""Benchmarks of the training data pipeline. docs/performance.md has the commands and the results."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil

from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.training.data.augmentation import Augmenter
from edgeyolo_core.training.recipe import Recipe, read_recipe_overrides
from plain_mosaic import render_plain_sample

PAPER_RECIPE_PATH = Path(__file__).resolve().parents[1] / "training" / "edgeyolo_coco.yaml"
# A file can have 65,000 hard links on ext4.
LINKS_PER_FILE = 10_000
# Approximately the average in COCO.
POLYGON_POINTS = 26


def measure_mosaic(arguments):
    """Compare our augmentation with the plain implementation, on one thread, with the paper's settings."""
    cv2.setNumThreads(1)
    dataset = read_dataset(arguments.data)
    recipe = Recipe(**read_recipe_overrides(PAPER_RECIPE_PATH))
    split = dataset.splits.get("val") or dataset.splits["train"]
    canvas = np.empty((640, 640, 3), np.uint8)
    cached = ResizedImageCache(split, (640, 640), Recipe.cache_mb)
    uncached = ResizedImageCache(split, (640, 640), 0)

    def create_our_renderer(images):
        augmenter = Augmenter(images, recipe)
        return lambda index, random: augmenter.render_augmented_sample(index, canvas, 1.0, random)

    def create_plain_renderer(images):
        return lambda index, random: render_plain_sample(images, index, recipe, random)

    def measure_sample_rate(render_sample, seed):
        random = np.random.default_rng(seed)
        start_time = time.process_time()
        for sample_index in range(arguments.samples):
            render_sample(sample_index % len(split), random)
        return arguments.samples / (time.process_time() - start_time)

    renderers = {
        "plain, decoding every image": create_plain_renderer(uncached),
        "ours, decoding every image": create_our_renderer(uncached),
        "plain, images in memory": create_plain_renderer(cached),
        "ours, images in memory (the default)": create_our_renderer(cached),
    }
    rounds = [[measure_sample_rate(render, seed) for render in renderers.values()] for seed in range(arguments.rounds)]
    for index, name in enumerate(renderers):
        # Each pair of renderers has the same image cache, and starts with the plain one.
        ratios = [rates[index] / rates[index - index % 2] for rates in rounds]
        print(
            f"{name:<38}{statistics.median(rates[index] for rates in rounds):6.1f} samples/s, "
            f"{statistics.median(ratios):.2f} times plain ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def write_synthetic_images(directory, image_count, random):
    """Write 640x480 JPEG files, nearly all as hard links, and return their COCO records."""
    directory.mkdir()
    pixels = cv2.resize(random.integers(0, 256, (120, 160, 3), np.uint8), (640, 480))
    records = []
    for index in range(image_count):
        path = directory / f"{index:012}.jpg"
        if index % LINKS_PER_FILE == 0:
            cv2.imwrite(str(path), pixels)
            link_target = path
        else:
            os.link(link_target, path)
        records.append({"id": index, "file_name": path.name, "width": 640, "height": 480})
    return records


def write_synthetic_annotations(path, image_records, box_count, random):
    """Write a COCO file with a polygon for every box. It is streamed, so that this process stays small."""
    angles = np.linspace(0, 2 * np.pi, POLYGON_POINTS, endpoint=False)
    unit_circle = (1 + np.column_stack([np.cos(angles), np.sin(angles)])) / 2
    # JSON objects without their closing brace, to which the IDs are appended.
    templates = []
    for top_left, size in zip(random.uniform(0, 240, (1000, 2)), random.uniform(8, 240, (1000, 2))):
        annotation = {
            "segmentation": [(top_left + unit_circle * size).round(2).ravel().tolist()],
            "area": size.prod(),
            "iscrowd": 0,
            "bbox": np.r_[top_left, size].round(2).tolist(),
        }
        templates.append(json.dumps(annotation, separators=(",", ":"))[:-1])
    categories = [{"id": category_id, "name": f"class {category_id}"} for category_id in range(1, 81)]
    with open(path, "w") as file:
        file.write(json.dumps({"images": image_records, "categories": categories})[:-1] + ',"annotations":[')
        for index, image_id in enumerate(random.integers(len(image_records), size=box_count).tolist()):
            if index > 0:
                file.write(",")
            template = templates[index % len(templates)]
            file.write(f'{template},"image_id":{image_id},"category_id":{index % 80 + 1},"id":{index}}}')
        file.write("]}")


def measure_indexing(arguments):
    """Measure the time and peak memory of `edgeyolo dataset` on a synthetic COCO dataset."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        image_records = write_synthetic_images(Path(directory, "train"), arguments.images, random)
        annotations_path = Path(directory, "instances_train.json")
        write_synthetic_annotations(annotations_path, image_records, arguments.boxes, random)
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "edgeyolo_ros", "dataset", directory]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("`edgeyolo dataset` failed.")
        elapsed_s = time.perf_counter() - start_time
        json_mb = annotations_path.stat().st_size / 1e6
        print(
            f"{arguments.images} images and {arguments.boxes} boxes in {json_mb:.0f} MB of JSON: "
            f"read and validated in {elapsed_s:.1f} s, with a peak of {usage.ru_maxrss / 1024:.0f} MB"
        )


def measure_memory(arguments):
    """Measure the peak memory of a training run in each epoch, including its data loader workers."""
    peak_bytes_by_epoch = {}
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        results_path = run_directory / "results.csv"
        options = ["--data", str(arguments.data), "--out", str(run_directory), *arguments.settings]
        trainer = psutil.Popen([sys.executable, "-m", "edgeyolo_ros", "train", *options])
        while trainer.poll() is None:
            try:
                epoch = len(results_path.read_text().splitlines()) if results_path.exists() else 1
                used_bytes = sum(process.memory_full_info().pss for process in (trainer, *trainer.children()))
                peak_bytes_by_epoch[epoch] = max(used_bytes, peak_bytes_by_epoch.get(epoch, 0))
            except psutil.NoSuchProcess:
                pass
            time.sleep(0.5)
    if trainer.returncode:
        sys.exit("`edgeyolo train` failed.")
    peaks_mb = [round(peak_bytes / 2**20) for peak_bytes in peak_bytes_by_epoch.values()]
    print("Peak MB in each epoch, and then in the export:", *peaks_mb)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)

    def add_benchmark(name, function):
        subparser = subparsers.add_parser(name, help=function.__doc__)
        subparser.set_defaults(run_benchmark=function)
        return subparser

    mosaic_parser = add_benchmark("mosaic", measure_mosaic)
    mosaic_parser.add_argument("data", type=Path)
    mosaic_parser.add_argument("--rounds", type=int, default=7)
    mosaic_parser.add_argument("--samples", type=int, default=40)
    index_parser = add_benchmark("index", measure_indexing)
    index_parser.add_argument("--images", type=int, default=120_000)
    index_parser.add_argument("--boxes", type=int, default=860_000)
    memory_parser = add_benchmark("memory", measure_memory)
    memory_parser.add_argument("data", type=Path)
    memory_parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    arguments.run_benchmark(arguments)


if __name__ == "__main__":
    main()
