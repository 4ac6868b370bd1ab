"""The installed TensorRT and pycuda, on this machine's GPU and DLA: `python3 -m pytest -m gpu test/gpu`."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from edgeyolo_core import Detector, Pipeline
from edgeyolo_core.backends.output_comparison import create_validation_images
from edgeyolo_core.backends.tensorrt.bindings import import_cuda, import_tensorrt
from edgeyolo_core.backends.tensorrt.cuda_context import get_cuda_context
from edgeyolo_core.backends.tensorrt.engine_cache import get_engine_cache_directory
from edgeyolo_core.export.fp16 import convert_to_fp16
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_ros.system.library_probes import run_probe
from fixtures.nvidia import detect_once
from fixtures.spot_model import BLUE, BOX, create_spot_image

# An engine build takes many minutes on a Xavier.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3600)]


def assert_top_detection_matches_onnxruntime(model, box_tolerance_px, score_tolerance, **settings):
    image = cv2.imread(str(SAMPLE_IMAGE_PATH))
    with Detector(model, backend="tensorrt", **settings) as detector, Detector(
        model, backend="onnxruntime"
    ) as reference:
        actual = detector(image)
        expected = reference(image)
    assert actual.score[0] == pytest.approx(expected.score[0], abs=score_tolerance)
    assert actual.xyxy[0] == pytest.approx(expected.xyxy[0], abs=box_tolerance_px)


@pytest.mark.parametrize(
    ("precision", "box_tolerance_px", "score_tolerance"), [("fp32", 0.2, 0.002), ("fp16", 3, 0.02)]
)
def test_starter_engine_matches_onnxruntime(precision, box_tolerance_px, score_tolerance):
    assert_top_detection_matches_onnxruntime(STARTER_FILE, box_tolerance_px, score_tolerance, precision=precision)


def test_engine_from_fp16_file_matches_onnxruntime(tmp_path):
    (tmp_path / "fp16.onnx").write_bytes(convert_to_fp16(ModelFile.read(STARTER_FILE)).SerializeToString())
    assert_top_detection_matches_onnxruntime(tmp_path / "fp16.onnx", 3, 0.02)


def test_engine_from_int8_file_matches_onnxruntime(tmp_path):
    quantizer = Quantizer(ModelFile.read(STARTER_FILE).to_onnx(None), create_validation_images((416, 416))[:, None])
    (tmp_path / "int8.onnx").write_bytes(quantizer.build_model(quantizer.quantizable_convolutions).SerializeToString())
    assert_top_detection_matches_onnxruntime(tmp_path / "int8.onnx", 40, 0.15)


@pytest.mark.parametrize(("dla_core", "calibrated"), [(-1, True), (0, False), (0, True)])
def test_calibrated_and_dla_engines_match_onnxruntime(tmp_path, caplog, dla_core, calibrated):
    if dla_core >= run_probe("dla")["core_count"]:
        pytest.skip("needs a DLA")
    if calibrated and not hasattr(import_tensorrt(), "IInt8EntropyCalibrator2"):
        pytest.skip("needs TensorRT 10 or older")
    caplog.set_level(logging.INFO, "edgeyolo_core")
    shutil.copy(SAMPLE_IMAGE_PATH, tmp_path)
    tolerances = (40, 0.15) if calibrated else (3, 0.02)
    calibration_images = str(tmp_path) if calibrated else ""
    assert_top_detection_matches_onnxruntime(
        STARTER_FILE, *tolerances, dla_core=dla_core, calibration_images=calibration_images
    )
    assert ("The DLA runs all" in caplog.text) == (dla_core >= 0)
    assert ("-int8-" in caplog.text) == calibrated


def test_concurrent_and_pipelined_frames_get_their_own_results(spot_model):
    images = [create_spot_image(spots=[(column, 10, BLUE)]) for column in range(10, 60)]
    results = []
    with Detector(spot_model, backend="tensorrt") as detector:
        with ThreadPoolExecutor(4) as pool:
            threaded_results = list(pool.map(detector, images))
        with Pipeline(detector, lambda result: results.append(result.detections)) as pipeline:
            for image in images:
                pipeline.submit(image)
    for detections_per_frame in (threaded_results, results):
        assert [boxes.xyxy[0, 0] for boxes in detections_per_frame] == pytest.approx(range(30, 430, 8), abs=0.5)


def test_live_frames_get_their_own_results_in_order(spot_model):
    images = [create_spot_image(spots=[(column, 10, BLUE)]) for column in range(10, 60)]
    results = []
    options = {"live": True, "decode": lambda index: images[index % 50]}
    with Detector(spot_model, backend="tensorrt") as detector, Pipeline(
        detector, results.append, **options
    ) as pipeline:
        while len(results) < 50:
            pipeline.submit(pipeline.statistics.received)
            time.sleep(0.0005)
    frame_indices = [result.frame for result in results]
    assert frame_indices == sorted(set(frame_indices))
    left_edges = [result.detections.xyxy[0, 0] for result in results]
    assert left_edges == pytest.approx([30 + 8 * (index % 50) for index in frame_indices], abs=0.5)


def test_engine_replays_validated_cuda_graph(spot_model, caplog):
    with Detector(spot_model, backend="tensorrt") as detector:
        assert detector(create_spot_image()).xyxy[0] == pytest.approx(BOX, abs=0.5)
    assert "layer by layer" not in caplog.text


def test_truncated_engine_is_rebuilt(spot_model, cache_directory):
    detect_once(spot_model, backend="tensorrt")
    (engine_path,) = get_engine_cache_directory().glob("*.engine")
    os.truncate(engine_path, engine_path.stat().st_size // 2)
    assert detect_once(spot_model, backend="tensorrt").xyxy[0] == pytest.approx(BOX, abs=0.5)


def test_repeated_loads_do_not_leak_gpu_memory(spot_model):
    cuda = import_cuda()
    free_bytes = []
    for _ in range(22):
        with Detector(spot_model, backend="tensorrt", input_size="1280x1280") as detector:
            detector.warm_up()
        with get_cuda_context(cuda):
            free_bytes.append(cuda.mem_get_info()[0])
    # A Jetson's free memory is shared with the entire system, so it is noisy. One input buffer is 5 MB.
    assert np.median(np.diff(free_bytes[2:])) > -2e6


def test_process_with_open_detector_exits_cleanly_on_sigint(spot_model):
    program = (
        "import signal, sys, time, numpy; from edgeyolo_core import Detector\n"
        # A shell's background job inherits an ignored SIGINT.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "detector = Detector(sys.argv[1], backend='tensorrt'); detector(numpy.zeros((360, 640, 3), 'uint8'))\n"
        # Short sleeps, because a signal that arrives just before a sleep is handled only after it.
        "try: print('open', flush=True); [time.sleep(0.1) for _ in range(600)]\n"
        "except KeyboardInterrupt: pass"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, spot_model], text=True, **pipes) as child:
        assert child.stdout.readline() == "open\n"
        child.send_signal(signal.SIGINT)
        assert "PyCUDA" not in child.communicate(timeout=30)[1]
    assert child.returncode == 0
