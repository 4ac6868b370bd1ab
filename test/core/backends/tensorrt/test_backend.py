"""The TensorRT backend against the strict fake. After each test, the `fake_gpu` fixture checks for leaks."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeyolo_core import Detector, Pipeline, UserError
from edgeyolo_core.backends.tensorrt.engine import Engine
from fixtures.nvidia import ONLY_TENSORRT_8, detect_once, get_fake_tensorrt_pythonpath, list_cached_files
from fixtures.spot_model import BLUE, BOX, create_spot_image


@pytest.mark.parametrize(("precision", "expected_precision"), [("auto", "fp16"), ("fp32", "fp32")])
def test_auto_selects_tensorrt_and_returns_expected_boxes(fake_gpu, spot_model, precision, expected_precision):
    with Detector(spot_model, precision=precision) as detector:
        assert (
            detector.backend.description
            == f"TensorRT {fake_gpu.trt.__version__}, {os.environ['FAKE_GPU']} (sm_72), {expected_precision}"
        )
        first = detector(create_spot_image())
        second = detector(create_spot_image(spots=[(10, 10, BLUE)]))
    assert (first.names, second.names) == (["red"], ["blue"])
    assert first.xyxy[0] == pytest.approx(BOX, abs=0.1)
    assert fake_gpu.list_builds() == [expected_precision]


def test_detector_returns_own_result_to_each_calling_thread(fake_gpu, spot_model):
    with Detector(spot_model) as detector, ThreadPoolExecutor(4) as pool:
        images = [create_spot_image(spots=[(column, 10, BLUE)]) for column in range(10, 22)]
        threaded_records = [detections.to_records() for detections in pool.map(detector, images)]
        assert threaded_records == [detector(image).to_records() for image in images]
    assert [round(records[0]["xyxy"][0]) for records in threaded_records] == list(range(30, 126, 8))


def test_repeated_loads_leak_nothing_and_open_detector_exits_cleanly_on_sigint(fake_gpu, spot_model):
    program = (
        "import sys, time, numpy, pycuda.driver as cuda; from edgeyolo_core import Detector\n"
        "for index in range(21):\n"
        "    assert not cuda.memory and not cuda.count_open_contexts()\n"
        "    detector = Detector(sys.argv[1]); detector(numpy.zeros((32, 640, 3), 'uint8'))\n"
        "    if index < 20: detector.close()\n"
        # Short sleeps, because a signal that arrives just before a sleep is handled only after it.
        "try: print('open', flush=True); [time.sleep(0.1) for _ in range(600)]\n"
        "except KeyboardInterrupt: pass"
    )
    environment = {**os.environ, "PYTHONPATH": get_fake_tensorrt_pythonpath(), "FAKE_ABORTS": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", program, spot_model], env=environment, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == b"open\n"
        child.send_signal(signal.SIGINT)
        assert child.wait(30) == 0
    assert len(fake_gpu.list_builds()) == 1


def test_unreferenced_detector_frees_gpu_memory(fake_gpu, spot_model, caplog):
    caplog.set_level("INFO", "edgeyolo_core")
    detector = Detector(spot_model)
    detector(create_spot_image())
    assert fake_gpu.cuda.memory
    del detector
    assert not fake_gpu.cuda.memory


@pytest.mark.parametrize("live", [False, True])
def test_pipeline_enqueues_frame_while_previous_one_is_running(fake_gpu, spot_model, monkeypatch, live):
    in_flight_counts = [0]
    begin_inference = Engine.begin_inference
    finish_inference = Engine.finish_inference

    def begin_slowly_and_count(engine, images):
        # Long enough for the next frame to be ready.
        time.sleep(0.05)
        in_flight_counts.append(in_flight_counts[-1] + 1)
        return begin_inference(engine, images)

    def finish_and_count(engine, lease):
        in_flight_counts.append(in_flight_counts[-1] - 1)
        return finish_inference(engine, lease)

    def create_frame(column):
        return create_spot_image(spots=[(column, 10, BLUE)])

    monkeypatch.setattr(Engine, "begin_inference", begin_slowly_and_count)
    monkeypatch.setattr(Engine, "finish_inference", finish_and_count)
    results = []
    with Detector(spot_model, input_size="640x384") as detector:
        detector.warm_up()
        with Pipeline(detector, results.append, live=live, decode=create_frame) as pipeline:
            for column in range(10, 30):
                pipeline.submit(column)
                time.sleep(0.02 if live else 0)
    assert max(in_flight_counts) == 2
    assert len(results) >= (3 if live else 20)
    assert [round(result.detections.xyxy[0, 0]) for result in results] == [8 * result.frame - 50 for result in results]


@ONLY_TENSORRT_8
@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FAKE_GPU", "", "no CUDA-capable device.*set the backend to onnxruntime"),
        ("FAKE_FAULT", "build", "could not build an engine: Could not find any implementation"),
        ("FAKE_FAULT", "out of memory", "CUDA failed: cuMem.* failed: out of memory. The GPU is out of memory"),
        ("FAKE_FAULT", "build memory", "could not build an engine: .*OutOfMemory.*GPU is out of memory"),
        ("FAKE_FAULT", "execute", "could not run the engine: .*illegal memory access"),
        ("EDGEYOLO_CACHE", os.devnull, "Cannot write to the cache.*Set EDGEYOLO_CACHE"),
    ],
)
def test_tensorrt_failure_raises_without_cpu_fallback(
    fake_gpu, spot_model, cache_directory, monkeypatch, variable, value, message
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=message):
        detect_once(spot_model)
    assert list_cached_files(cache_directory) == []


def test_detector_rejects_missing_pycuda_and_unsupported_tensorrt_version(fake_gpu, spot_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pycuda.driver", None)
        with pytest.raises(UserError, match="pip install pycuda"):
            Detector(spot_model)
    monkeypatch.setattr(fake_gpu.trt, "__version__", "8.2.1.8")
    with pytest.raises(UserError, match=r"8\.2\.1\.8, but 8\.5"):
        Detector(spot_model)
