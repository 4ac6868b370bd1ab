"""`Detector` against Ultralytics' `predict` with the same YOLO11n weights, on 720p frames."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Iterator

import cv2

from comparison import Comparison, Inputs, run_python, run_verb
from edgeyolo_core import Detector
from ultralytics_predictor import open_predictor

# Each call is long enough that the other subject's spinning threads, and the request to the child process, are noise.
FRAME_COUNT = 10
DURATION_S = 6


def prepare_model_files(inputs: Inputs) -> dict[str, Path]:
    """Return our model files, by precision."""
    fp32_path = inputs.import_model("yolo11n", "ultralytics")
    int8_path = inputs.work_directory / "yolo11n_int8.onnx"
    if not int8_path.exists():
        run_verb("export", fp32_path, "--precision", "int8", "--data", inputs.data_directory / "coco", "-o", int8_path)
    return {"FP32": fp32_path, "INT8": int8_path}


def prepare_peer_models(inputs: Inputs) -> dict[str, Path]:
    """Return the models for `predict`: the default export, and OpenVINO models at 640x384. INT8 needs NNCF."""
    source_path = inputs.data_directory / "models/yolo11n/yolo11n.onnx"
    paths = {"ONNX": source_path}
    calibration_arguments: dict[str, list[Path]] = {"FP32": []}
    if find_spec("nncf"):
        calibration_arguments["INT8"] = [inputs.data_directory / "coco/train"]
    for precision, arguments in calibration_arguments.items():
        paths[precision] = directory = inputs.work_directory / f"yolo11n_{precision}_openvino_model"
        if not (directory / "metadata.yaml").exists():
            run_python(Path(__file__).with_name("ultralytics_openvino.py"), source_path, directory, *arguments)
    return paths


def generate_comparisons(inputs: Inputs) -> Iterator[Comparison]:
    image_paths = sorted((inputs.data_directory / "visdrone/VisDrone2019-DET-val/images").iterdir())[::5]
    frames = [cv2.resize(cv2.imread(str(path)), (1280, 720)) for path in image_paths[:FRAME_COUNT]]
    frame_paths = [inputs.work_directory / f"720p_{index}.png" for index in range(FRAME_COUNT)]
    for path, frame in zip(frame_paths, frames):
        cv2.imwrite(str(path), frame)
    model_paths = prepare_model_files(inputs)
    for peer_format, peer_path in prepare_peer_models(inputs).items():
        if peer_format == "ONNX":
            reference = "Ultralytics' `predict`, the same file"
            subjects = [(precision, backend) for backend in ("auto", "onnxruntime") for precision in model_paths]
        else:
            reference = f"`predict` on OpenVINO, 640x384, {peer_format}"
            subjects = [(peer_format, "auto")]
        with open_predictor(peer_path, inputs.work_directory) as predict:
            assert sum(map(len, predict(frame_paths)))
            for precision, backend in subjects:
                with Detector(model_paths[precision], backend=backend) as detector:
                    assert sum(len(detector(frame)) for frame in frames)
                    yield Comparison(
                        f"`Detector`, YOLO11n in {precision}, backend {backend}, {FRAME_COUNT} 720p frames",
                        lambda: [detector(frame) for frame in frames],
                        reference,
                        lambda: predict(frame_paths),
                        "peer",
                        DURATION_S,
                    )
