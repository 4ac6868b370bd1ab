"""Training throughput on a GPU: our trainer, its network's forward and backward pass alone, and Ultralytics' trainer.

    python benchmarks/training_throughput.py DATA_YAML [KEY=VALUE...]

The work at the end of an epoch is skipped for our trainer. For Ultralytics', DATA_YAML needs more images than the timed
steps consume. The subject `synchronizations` counts how often the host waits for the GPU in a step of each family.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network
from edgeyolo_core.training.device import select_autocast_dtype
from edgeyolo_core.training.train_step import TrainingState
from edgeyolo_core.training.trainer import Trainer
from edgeyolo_ros.cli import main as run_verb

BATCH_SIZE = 64
IMAGE_SIZE = 640
# The warm-up outlasts the batches that the data loader's workers prefetch.
WARM_UP_STEPS = 30
TIMED_STEPS = 50
FAMILY_SETTINGS = (
    "model=starter",
    "model=starter teacher=starter",
    "model=edgeyolo-tiny",
    "model=ppyoloe-s early=0",
    "model=ppyoloe-s early=1",
    "model=yolov7-tiny",
    "model=yolov4-tiny",
)


class TimingComplete(BaseException):
    """Stops a trainer from inside its loop."""


class StepTimer:
    def __init__(self, label: str) -> None:
        self._label = label
        self._step_count = 0
        self._start_time = 0.0
        self._utilization_samples: list[int] = []

    def count_step(self, *_: object) -> None:
        self._step_count += 1
        if self._step_count == WARM_UP_STEPS:
            torch.cuda.synchronize()
            self._start_time = time.perf_counter()
        elif self._step_count > WARM_UP_STEPS:
            self._utilization_samples.append(torch.cuda.utilization())
        if self._step_count == WARM_UP_STEPS + TIMED_STEPS:
            torch.cuda.synchronize()
            images_per_s = TIMED_STEPS * BATCH_SIZE / (time.perf_counter() - self._start_time)
            utilization = statistics.mean(self._utilization_samples)
            print(f"\n{self._label}: {images_per_s:.0f} images/s, GPU {utilization:.0f}% busy")
            raise TimingComplete


def time_network(_data: Path, _output_directory: str, _overrides: list[str]) -> None:
    timer = StepTimer("Forward and backward pass alone")
    network = Network(NETWORKS["edgeyolo_tiny"], 80).cuda().to(memory_format=torch.channels_last)
    images = (torch.rand(BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, 3, device="cuda") * 255).permute(0, 3, 1, 2)
    while True:
        with torch.autocast("cuda", select_autocast_dtype(images.device)):
            (predictions,) = network(images)
        sum(tensor.mean() for tensor in (predictions.boxes, predictions.classes, predictions.objectness)).backward()
        network.zero_grad()
        timer.count_step()


def time_our_trainer(data: Path, output_directory: str, overrides: list[str]) -> None:
    timer = StepTimer(" ".join(["edgeyolo train", *overrides]))
    train_step = TrainingState.train_step

    def run_and_count_step(*arguments: object) -> object:
        loss_terms = train_step(*arguments)
        timer.count_step()
        return loss_terms

    options = ["--data", str(data), "--out", output_directory, "--recipe", "edgeyolo_coco"]
    skip_epoch_end = mock.patch.object(Trainer, "_finish_epoch")
    with mock.patch.object(TrainingState, "train_step", run_and_count_step), skip_epoch_end:
        run_verb(["train", *options, f"batch={BATCH_SIZE}", "multi_scale=0", *overrides])


def count_synchronizations(data: Path, output_directory: str, overrides: list[str]) -> None:
    train_step = TrainingState.train_step

    def run_and_inspect_step(state: TrainingState, *arguments: object) -> object:
        if state.update_count < 3:
            return train_step(state, *arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            loss_terms = train_step(state, *arguments)
            torch.cuda.set_sync_debug_mode("default")
        sites = [f"{Path(item.filename).name}:{item.lineno}" for item in caught if "called a sync" in str(item.message)]
        is_pinned = arguments[0].pixels.is_pinned()
        print(f"{len(sites)} synchronization(s) per step {dict(Counter(sites))}; pinned {is_pinned}; loss {loss_terms}")
        raise TimingComplete

    for index, settings in enumerate(FAMILY_SETTINGS):
        print(settings, flush=True)
        options = ["--data", str(data), "--out", f"{output_directory}/{index}", "size=256x256", "workers=2"]
        with mock.patch.object(TrainingState, "train_step", run_and_inspect_step), suppress(TimingComplete):
            run_verb(["train", *options, *settings.split(), *overrides])


def time_ultralytics(data: Path, output_directory: str, _overrides: list[str]) -> None:
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    from ultralytics import YOLO

    model = YOLO("yolo11s.yaml")
    model.add_callback("on_train_batch_end", StepTimer("Ultralytics, YOLO11s").count_step)
    model.train(data=str(data), batch=BATCH_SIZE, imgsz=IMAGE_SIZE, project=output_directory, plots=False, cache="ram")


SUBJECTS = {
    "network": time_network,
    "ours": time_our_trainer,
    "ultralytics": time_ultralytics,
    "synchronizations": count_synchronizations,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="Recipe keys for our trainer.")
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    arguments = parser.parse_args()
    for subject in arguments.subjects:
        with tempfile.TemporaryDirectory() as directory, suppress(TimingComplete):
            SUBJECTS[subject](arguments.data.resolve(), directory, arguments.overrides)
