"""INT8 against FP32 on each CPU backend, and `export --precision int8` against the inference that it needs."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Iterator

import cv2
import numpy as np

from comparison import Comparison, Inputs, run_verb
from edgeyolo_core import Detector
from edgeyolo_core.backends.registry import CPU_BACKENDS, list_installed_backends
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from verb_inputs import write_official_checkpoint

BACKENDS = [name for name in list_installed_backends() if name in CPU_BACKENDS]
CALIBRATION_IMAGE_COUNT = 128


def quantize_all_layers(fp32_path: Path, inputs: Inputs, frame: np.ndarray) -> Path:
    """Return an INT8 file that is calibrated on `frame`. The ranges do not affect the speed."""
    int8_path = inputs.work_directory / f"{fp32_path.stem}_all_int8.onnx"
    with Detector(fp32_path, backend=BACKENDS[0]) as detector:
        quantizer = Quantizer(detector.model.to_onnx(None), [detector.preprocess(frame)[0]])
    model = quantizer.build_model(quantizer.quantizable_convolutions, quantizer.convolutions)
    int8_path.write_bytes(model.SerializeToString())
    return int8_path


def compare_precisions(name: str, fp32_path: Path, inputs: Inputs) -> Iterator[Comparison]:
    frame = cv2.resize(cv2.imread(str(SAMPLE_IMAGE_PATH)), (1280, 720))
    int8_path = quantize_all_layers(fp32_path, inputs, frame)
    for backend in BACKENDS:
        with Detector(int8_path, backend=backend) as int8, Detector(fp32_path, backend=backend) as fp32:
            for detector in (int8, fp32):
                detector.warm_up([(1280, 720)])
            feature = f"`Detector`, 720p, {name} in INT8 on {int8.backend.display_name}"
            yield Comparison(feature, partial(int8, frame), "FP32", partial(fp32, frame), "peer", duration_s=2)


def compare_export(fp32_path: Path, inputs: Inputs) -> Comparison:
    """The floor is the fewest passes: FP32 on all images, and INT8 once for TensorRT and once per CPU backend."""
    coco = inputs.data_directory / "coco"
    int8_path = inputs.work_directory / "exported_int8.onnx"

    train_paths, val_paths = (sorted((coco / split).rglob("*.jpg")) for split in ("train", "val"))
    with Detector(fp32_path, backend=BACKENDS[0]) as detector:
        train_batches, val_batches = (
            [detector.preprocess(cv2.imread(str(path)))[0] for path in paths]
            for paths in (train_paths[:CALIBRATION_IMAGE_COUNT], val_paths)
        )

    def run_inference_passes() -> None:
        passes = [(fp32_path, BACKENDS[-1], train_batches + val_batches)]
        passes += [(int8_path, backend, val_batches) for backend in (BACKENDS[0], *BACKENDS)]
        for path, backend, batches in passes:
            with Detector(path, backend=backend) as detector:
                for batch in batches:
                    detector.backend.infer(batch)

    export = partial(run_verb, "export", fp32_path, "--precision", "int8", "--data", coco, "-o", int8_path)
    feature = "`export --precision int8`, YOLO11n, COCO"
    return Comparison(feature, export, "Its inference passes", run_inference_passes, "floor", min_rounds=1)


def generate_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    yolo11n_path = inputs.import_model("yolo11n", "ultralytics")
    yield from compare_precisions("YOLO11n", yolo11n_path, inputs)
    yield from compare_precisions("the starter", STARTER_FILE, inputs)
    _, lrelu_path = write_official_checkpoint(inputs, "edgeyolo_tiny_lrelu")
    yield from compare_precisions("edgeyolo-tiny-lrelu", lrelu_path, inputs)
    yield compare_export(yolo11n_path, inputs)
