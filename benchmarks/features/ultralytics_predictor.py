"""Ultralytics' `predict` in a child process, since importing Ultralytics patches OpenCV."""

from __future__ import annotations

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import cv2
import numpy as np

from edgeyolo_core.backends.onnxruntime_backend import import_onnxruntime
from edgeyolo_core.backends.openvino_backend import import_openvino

REPOSITORY = Path(__file__).resolve().parents[2]


@contextmanager
def open_predictor(model_path: Path, work_directory: Path, **options: Any) -> Iterator[Callable[..., list[np.ndarray]]]:
    """Yield a function from image paths to each image's rows of xyxy, score and class. `options` go to `predict`.

    Each file is decoded only once, so a later call takes only the time of `predict`.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, (work_directory,)) as pool:
        yield lambda image_paths: pool.submit(_predict_images, model_path, image_paths, options).result()


@lru_cache(maxsize=None)
def _load_model(model_path: Path) -> Any:
    sys.path[:0] = [str(REPOSITORY / "benchmarks/nodes"), str(REPOSITORY / "test/fakes/for_ultralytics")]
    from random_yolo import import_yolo

    # These imports disable the telemetry of the two runtimes.
    import_onnxruntime()
    import_openvino()
    return import_yolo()(str(model_path), task="detect")


@lru_cache(maxsize=None)
def _read_image(path: Path) -> np.ndarray:
    return cv2.imread(str(path))


def _predict_images(model_path: Path, image_paths: Sequence[Path], options: dict[str, Any]) -> list[np.ndarray]:
    model = _load_model(model_path)
    return [model.predict(_read_image(path), device="cpu", **options)[0].boxes.data.numpy() for path in image_paths]
