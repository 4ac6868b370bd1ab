"""Post-training INT8 quantization that keeps the most sensitive convolutions in float to bound the loss of AP."""

from __future__ import annotations

import logging
import threading
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Callable, Iterator, Sequence

import numpy as np
import onnx

from edgeyolo_core.backends.cpu_graph import require_reference_backend
from edgeyolo_core.backends.registry import CPU_BACKENDS, list_installed_backends
from edgeyolo_core.common.atomic_write import create_temporary_directory
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.dataset import Dataset, Split
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.datasets.origin import get_holdout_version
from edgeyolo_core.evaluation.coco_metrics import EVALUATION_SETTINGS, compute_coco_metrics
from edgeyolo_core.evaluation.split_detection import detect_in_split
from edgeyolo_core.evaluation.split_selection import subsample_split
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.imaging.image_files import sample_indices_evenly
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.model_file.format import ModelFile

log = logging.getLogger(__name__)

_MAX_CALIBRATION_IMAGES = 128
_MAX_SENSITIVITY_IMAGES = 8
_MAX_EVALUATION_IMAGES = 500
# Bounds how far a trial can overshoot the number of float convolutions that are needed.
_MAX_ERROR_FRACTION_PER_TRIAL = 0.8


@dataclass(frozen=True)
class QuantizationResult:
    """A quantized model, with its AP in percent before and after quantization."""

    model: onnx.ModelProto
    fp32_ap: float
    int8_ap: float
    """The minimum over the installed CPU backends, and over the Q/DQ pairs that TensorRT computes."""
    float_convolution_count: int
    """For TensorRT."""
    cpu_float_convolution_count: int
    convolution_count: int
    evaluated_image_count: int


def quantize_within_ap_loss(source: Path, dataset: Dataset, max_ap_loss: float) -> QuantizationResult:
    """Quantize a model, keeping more convolutions in float on each trial until the loss of AP is within the limit.

    TensorRT and the CPU backends quantize differently, so each gets its own selection of convolutions.

    Args:
        source: The path of an FP32 model file.
        dataset: Labeled images, for calibration and evaluation.
        max_ap_loss: The limit, in percentage points of COCO AP.

    Raises:
        UserError: The FP32 AP is too low to measure the loss, or the last trial still exceeds `max_ap_loss`.
    """
    calibration_split, evaluation_split = _select_splits(dataset, ModelFile.read(source).info.origin)
    reference_backend = require_reference_backend()
    backends = [name for name in list_installed_backends() if name in CPU_BACKENDS]
    fp32_ap = _evaluate_ap(source, reference_backend, dataset, evaluation_split)
    if fp32_ap <= max_ap_loss:
        raise UserError(
            f"The model scores only {fp32_ap:.1f} AP on {dataset.name}, so a loss of {max_ap_loss:g} would not show. "
            "Pass --data with images like its training data."
        )
    log.info("FP32 scores %.2f AP on %d images. Calibrating.", fp32_ap, len(evaluation_split))
    with _create_detector(source, reference_backend) as detector:
        calibration_batches = generate_network_inputs(detector, calibration_split, _MAX_CALIBRATION_IMAGES)
        quantizer = Quantizer(detector.model.to_onnx(None), calibration_batches)
        sensitivity_batches = list(generate_network_inputs(detector, calibration_split, _MAX_SENSITIVITY_IMAGES))

    search = _LayerSearch(quantizer, sensitivity_batches, fp32_ap, max_ap_loss)

    def evaluate_model(model: onnx.ModelProto, backend_names: Sequence[str]) -> float:
        """Return the minimum AP on `backend_names`, or the first that exceeds the limit."""
        aps = []
        with create_temporary_directory() as directory:
            trial_path = directory / "int8.onnx"
            trial_path.write_bytes(model.SerializeToString())
            for backend in backend_names:
                aps.append(_evaluate_ap(trial_path, backend, dataset, evaluation_split))
                if fp32_ap - aps[-1] > max_ap_loss:
                    break
        return min(aps)

    # Without `cpu_quantization`, a CPU backend computes the file's Q/DQ pairs, as TensorRT does.
    qdq_names, qdq_ap = search.select_layers(
        "TensorRT",
        quantizer.quantizable_convolutions,
        lambda names: evaluate_model(quantizer.build_model(names), backends[:1]),
    )
    # ONNX Runtime is last in `backends`. It rounds more tensors, so it is the first to exceed the limit.
    cpu_names, cpu_ap = search.select_layers(
        "the CPU",
        quantizer.convolutions,
        lambda names: evaluate_model(quantizer.build_model(qdq_names, names), backends[::-1]),
    )
    convolution_count = quantizer.convolution_count
    return QuantizationResult(
        quantizer.build_model(qdq_names, cpu_names),
        fp32_ap,
        int8_ap=min(qdq_ap, cpu_ap),
        float_convolution_count=convolution_count - len(qdq_names),
        cpu_float_convolution_count=convolution_count - len(cpu_names),
        convolution_count=convolution_count,
        evaluated_image_count=len(evaluation_split),
    )


def generate_network_inputs(detector: Detector, split: Split, max_count: int) -> Iterator[np.ndarray]:
    """Yield the input batch that `detector` computes for each of up to `max_count` evenly spaced images of `split`."""
    for index in sample_indices_evenly(len(split), max_count):
        yield np.repeat(detector.preprocess(read_split_image(split, index))[0], detector.model.fixed_batch or 1, 0)


def _select_splits(dataset: Dataset, origin: str) -> tuple[Split, Split]:
    """Return the calibration images and the evaluation images, which are disjoint unless there is only one split."""
    splits = dataset.ensure_validation_split(get_holdout_version(origin, dataset)).splits
    held_out = splits.get("val") or splits["test"]
    return splits.get("train") or held_out, subsample_split(held_out, _MAX_EVALUATION_IMAGES)


@dataclass
class _LayerSearch:
    """Selects the convolutions to quantize, by trials that keep more and more of the sensitive ones in float."""

    quantizer: Quantizer
    sensitivity_batches: list[np.ndarray]
    fp32_ap: float
    max_ap_loss: float

    @cached_property
    def _sensitivities(self) -> dict[str, float]:
        # This runs the model once per convolution, so it waits until a trial has failed.
        return self.quantizer.measure_sensitivities(self.sensitivity_batches)

    def select_layers(
        self, device_name: str, candidates: list[str], evaluate: Callable[[Sequence[str]], float]
    ) -> tuple[list[str], float]:
        """Return the subset of `candidates` of the first trial within the limit, and its AP according to `evaluate`.

        Raises:
            UserError: Keeping half of `candidates` in float is not enough. Beyond that, INT8 gains little speed.
        """
        convolution_count = self.quantizer.convolution_count
        max_excluded_count = len(candidates) // 2
        int8_names = candidates
        while True:
            ap = evaluate(int8_names)
            loss = self.fp32_ap - ap
            summary = f"{convolution_count - len(int8_names)} of {convolution_count} convolutions in float"
            log.info("For %s, with %s, INT8 scores %.2f AP.", device_name, summary, ap)
            if loss <= self.max_ap_loss:
                return int8_names, ap
            excluded_count = len(candidates) - len(int8_names)
            if excluded_count >= max_excluded_count:
                raise UserError(
                    f"INT8 loses {loss:.2f} AP even with {summary}, and --max-ap-loss is {self.max_ap_loss:g}. Nothing "
                    "was written. Increase --max-ap-loss, or use the FP32 file, which TensorRT runs in FP16."
                )
            ranked_names = sorted(int8_names, key=lambda name: -self._sensitivities[name])
            # Estimates that the loss is proportional to the summed sensitivity, which skips trials that would fail.
            cumulative_errors = np.cumsum([self._sensitivities[name] for name in ranked_names])
            removable_fraction = min(1 - self.max_ap_loss / loss, _MAX_ERROR_FRACTION_PER_TRIAL)
            estimated_step = int(np.searchsorted(cumulative_errors, cumulative_errors[-1] * removable_fraction)) + 1
            step = max(estimated_step, excluded_count // 2)
            int8_names = ranked_names[min(step, max_excluded_count - excluded_count) :]


def _create_detector(model_path: Path, backend: str) -> Detector:
    return Detector(model_path, backend=backend, **asdict(EVALUATION_SETTINGS))


def _evaluate_ap(model_path: Path, backend: str, dataset: Dataset, split: Split) -> float:
    with _create_detector(model_path, backend) as detector:
        # A CPU backend builds no engine, so there is nothing to cancel.
        detections = detect_in_split(detector, split, threading.Event())
    ap = compute_coco_metrics(dataset, split, detections, detector.classes).overall["AP"]
    if ap is None:
        raise UserError(f"The evaluation images of {dataset.name} have no object of the model's classes.")
    return ap
