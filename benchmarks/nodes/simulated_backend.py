"""A simulated accelerator backend, which sleeps for the inference time and returns a fixed number of objects."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import Callable

import numpy as np
import onnx

from edgeyolo_core.backends.base import Backend, InferenceFunction
from edgeyolo_core.backends.registry import BACKENDS
from edgeyolo_core.model_file.class_names import COCO_CLASSES
from edgeyolo_core.model_file.format import METADATA_KEY, ModelFile, ModelInfo
from edgeyolo_core.model_zoo.registry import STARTER_FILE

INPUT_SIDE = 640
# Neighboring cells of a real network detect the same object, and NMS has to suppress all but one.
_BOXES_PER_OBJECT = 5
_CLASS_COUNT = 4
_OBJECTS_PER_ROW = 25


def create_candidates(object_count: int) -> np.ndarray:
    """Return the network output for at most 300 objects, on a grid within the top 360 pixels of the input."""
    random = np.random.RandomState(0)
    object_indices = np.arange(object_count).repeat(_BOXES_PER_OBJECT)
    box_count = len(object_indices)
    grid_rows, grid_columns = np.divmod(object_indices, _OBJECTS_PER_ROW)
    centers = np.column_stack([grid_columns * 25 + 20, grid_rows * 28 + 20])
    xyxy = np.hstack([centers - 15, centers + 15]) + random.uniform(-1.5, 1.5, (box_count, 4))
    rows = np.column_stack([xyxy, random.uniform(0.3, 0.95, box_count), object_indices % _CLASS_COUNT])
    candidates = np.zeros((ModelInfo.candidates, 6), np.float32)
    candidates[:box_count] = rows[np.argsort(-rows[:, 4])]
    return candidates


class SimulatedAccelerator:
    """Like a GPU, it queues a batch while it processes another, and starts on it when that one completes."""

    def __init__(self, network_ms: float, object_count: int) -> None:
        self._inference_s = network_ms / 1000
        self._candidates = create_candidates(object_count)[None]
        self._busy_until = 0.0

    def begin_inference(self, images: np.ndarray) -> Callable[[], np.ndarray]:
        completion_time = max(time.monotonic(), self._busy_until) + self._inference_s
        self._busy_until = completion_time

        def wait_for_output() -> np.ndarray:
            remaining_s = completion_time - time.monotonic()
            if remaining_s > 0:
                time.sleep(remaining_s)
            return self._candidates.repeat(len(images), 0)

        return wait_for_output

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.begin_inference(images)()


def install_backend(network_ms: float, object_count: int, is_synchronous: bool = False) -> None:
    """Replace the backend `onnxruntime` in this process with the simulated one. A synchronous one has no queue."""
    accelerator = SimulatedAccelerator(network_ms, object_count)

    class SimulatedBackend(Backend):
        display_name = "Simulated"
        is_asynchronous = not is_synchronous

        def begin_inference(self, images: np.ndarray) -> Callable[[], np.ndarray]:
            return super().begin_inference(images) if is_synchronous else accelerator.begin_inference(images)

        def _initialize_device(self) -> str:
            return f"{network_ms:g} ms"

        def _load_network(self, shape: tuple[int, ...] | None) -> InferenceFunction:
            return accelerator

    BACKENDS["onnxruntime"] = SimulatedBackend


def write_model(path: Path) -> None:
    """Write a model file for the simulated backend, which uses only its metadata."""
    starter = ModelFile.read(STARTER_FILE)
    model = starter.to_onnx(None)
    info = replace(starter.info, classes=COCO_CLASSES, default_wh=(INPUT_SIDE, INPUT_SIDE))
    onnx.helper.set_model_props(model, {METADATA_KEY: info.to_json()})
    path.write_bytes(model.SerializeToString())
