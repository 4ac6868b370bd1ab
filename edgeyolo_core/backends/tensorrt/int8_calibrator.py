"""INT8 calibration of an FP32 model with TensorRT's entropy calibrator, the only INT8 mode that the DLA supports."""

from __future__ import annotations

import hashlib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.imaging.image_files import list_image_files, sample_indices_evenly

MAX_CALIBRATION_IMAGES = 500


@dataclass(frozen=True)
class CalibrationSet:
    """The image files to calibrate on.

    Attributes:
        files: Their absolute paths.
        sha256: The hash of their content. Changing an image invalidates the engine, and moving the directory does not.
    """

    files: tuple[Path, ...]
    sha256: str

    @classmethod
    def from_directory(cls, path: str) -> CalibrationSet:
        """Sample up to `MAX_CALIBRATION_IMAGES` files evenly from the directory `path`.

        Raises:
            UserError: `path` is not a directory, or contains no images.
        """
        directory = expand_user_path(path).absolute()
        if not directory.is_dir():
            raise UserError(f"calibration_images is {path!r}, but must be a directory of images from the camera.")
        all_files = list_image_files(directory)
        files = tuple(all_files[index] for index in sample_indices_evenly(len(all_files), MAX_CALIBRATION_IMAGES))
        digest = hashlib.sha256()
        for file in files:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return cls(files, digest.hexdigest())


@contextmanager
def create_calibrator(trt: Any, cuda: Any, batches: Iterator[np.ndarray]) -> Iterator[Any]:
    """Yield a calibrator that uploads `batches`, for a build inside the `with` block.

    The CUDA context must be current. An exception from reading or uploading a batch is re-raised when the block exits.
    """
    errors: list[Exception] = []
    # Holds at most one allocation, which must be freed while the context is still current.
    device_buffers: list[Any] = []

    class Calibrator(trt.IInt8EntropyCalibrator2):
        def __init__(self) -> None:
            trt.IInt8EntropyCalibrator2.__init__(self)

        def get_batch_size(self) -> int:
            # In explicit batch mode, the batch size is part of the network's input shape.
            return 1

        def get_batch(self, names: list[str]) -> list[int] | None:
            try:
                batch = next(batches, None)
                if batch is None:
                    return None
                if not device_buffers:
                    device_buffers.append(cuda.mem_alloc(batch.nbytes))
                cuda.memcpy_htod(device_buffers[0], batch)
            except Exception as error:  # noqa: BLE001 - TensorRT would print it and calibrate on the earlier batches
                errors.append(error)
                return None
            return [int(device_buffers[0])]

        def read_calibration_cache(self) -> None:
            """Report no cached ranges, so that none can be stale."""

        def write_calibration_cache(self, cache: memoryview) -> None:
            """Discard the tensor ranges in `cache`. The engine that contains them is cached instead."""

    try:
        yield Calibrator()
    finally:
        device_buffers.clear()
        if errors:
            raise errors.pop()
