"""Builds a TensorRT engine and validates it against the reference backend. It runs in a child process."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Iterable, Iterator

import numpy as np

from edgeyolo_core.backends.cpu_graph import get_reference_backend_name
from edgeyolo_core.backends.output_comparison import (
    TOLERANCES,
    ComparisonResult,
    compare_outputs,
    compute_reference_candidates,
    create_validation_images,
)
from edgeyolo_core.backends.tensorrt.bindings import import_cuda, import_tensorrt
from edgeyolo_core.backends.tensorrt.cuda_context import get_cuda_context
from edgeyolo_core.backends.tensorrt.engine import Engine
from edgeyolo_core.backends.tensorrt.engine_builder import EngineBuildResult, build_engine, format_precision_hint
from edgeyolo_core.backends.tensorrt.engine_cache import CacheEntry, EngineKey
from edgeyolo_core.backends.tensorrt.int8_calibrator import CalibrationSet, create_calibrator
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.imaging.image_files import sample_indices_evenly
from edgeyolo_core.imaging.image_reader import read_image_file
from edgeyolo_core.imaging.letterbox import apply_letterbox
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.intermediate_outputs import remove_top_k

log = logging.getLogger(__name__)

_MAX_VALIDATED_CALIBRATION_IMAGES = 16


def build_validated_engine(
    model_path: Path, key: EngineKey, dla_core: int, calibration: CalibrationSet | None, timing_entry: CacheEntry | None
) -> tuple[CacheEntry, CacheEntry]:
    """Build the engine that `key` describes, and compare its output with the reference backend's.

    Args:
        model_path: The model file, whose hash must equal `key.model_sha256`.
        key: The engine's input shape and precision.
        dla_core: The DLA core to build for, or `NO_DLA` for the GPU.
        calibration: The images for INT8 calibration, or None.
        timing_entry: The timing cache of earlier builds, or None.

    Returns:
        The entries for the engine and for the updated timing cache. If validation fails, the engine's entry has no
        content, and its only note is the error message.

    Raises:
        UserError: The model file has changed, a calibration image is corrupt, or the engine fails to build or run.
    """
    model = ModelFile.read(model_path)
    if model.sha256 != key.model_sha256:
        raise UserError(f"{model_path} has changed since it was loaded. Restart to use the new file.")
    # These steps are fast, so they come first: an error in one must not cost a build.
    reference_name = get_reference_backend_name()
    images = _load_validation_images(model, key, calibration)
    batch_size = key.shape[0]
    expected = np.concatenate(list(_iterate_batches(compute_reference_candidates(model, images), batch_size)))
    trt = import_tensorrt()
    cuda = import_cuda()
    context = get_cuda_context(cuda)

    # A separate function, so that its TensorRT objects are freed while the context is current.
    def calibrate_and_build() -> EngineBuildResult:
        with ExitStack() as stack:
            calibrator = None
            if calibration:
                batches = _iterate_batches(_read_letterboxed_images(calibration.files, model, key), batch_size)
                calibrator = stack.enter_context(create_calibrator(trt, cuda, batches))
            # The host sorts only the candidates above the score threshold, so the engine needs no TopK.
            graph = remove_top_k(model.to_onnx(key.shape))
            serialized_timing_cache = timing_entry.content if timing_entry else b""
            return build_engine(trt, graph, key.precision, dla_core, calibrator, serialized_timing_cache)

    with context:
        result = calibrate_and_build()
    with closing(Engine(trt, context, result.engine, dla_core)) as engine:
        actual = np.concatenate([engine.infer(batch) for batch in _iterate_batches(images, batch_size)])

    comparison = compare_outputs(actual, expected, TOLERANCES["calibrated" if calibration else key.precision])
    if comparison.passed:
        engine_entry = CacheEntry(result.engine, (f"The engine passed validation: {comparison}.", *result.notes))
    else:
        engine_entry = CacheEntry(b"", (_format_validation_failure(key, reference_name, comparison),))
    return engine_entry, CacheEntry(result.timing_cache)


def _format_validation_failure(key: EngineKey, reference_name: str, comparison: ComparisonResult) -> str:
    device = " on the DLA" if key.on_dla else ""
    hint = format_precision_hint(key.precision, key.on_dla)
    if key.calibration_sha256:
        hint += " Or calibrate on more images from the camera itself."
    return (
        f"The {key.precision} engine{device} failed validation against {reference_name}, and was not cached: "
        f"{comparison}. {hint}"
    )


def _load_validation_images(model: ModelFile, key: EngineKey, calibration: CalibrationSet | None) -> np.ndarray:
    if calibration is None:
        return create_validation_images((key.shape[2], key.shape[1]))
    log.info("Calibrating on %d images from %s.", len(calibration.files), calibration.files[0].parent)
    # The calibrated ranges are valid only for such images. All are decoded, to detect a corrupt one before the build.
    selected_indices = sample_indices_evenly(len(calibration.files), _MAX_VALIDATED_CALIBRATION_IMAGES)
    images = _read_letterboxed_images(calibration.files, model, key)
    return np.stack([image for index, image in enumerate(images) if index in selected_indices])


def _read_letterboxed_images(files: Iterable[Path], model: ModelFile, key: EngineKey) -> Iterator[np.ndarray]:
    for file in files:
        canvas = np.empty(key.shape[1:], np.uint8)
        apply_letterbox(read_image_file(file), canvas, model.info.fit)
        yield canvas


def _iterate_batches(arrays: Iterable[np.ndarray], batch_size: int) -> Iterator[np.ndarray]:
    """Stack `arrays` into batches of `batch_size`. The last batch is padded by repeating its own elements."""
    remaining = iter(arrays)
    while batch := list(islice(remaining, batch_size)):
        yield np.resize(np.stack(batch), (batch_size, *batch[0].shape))
