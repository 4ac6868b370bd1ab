"""The per-frame path on TensorRT: graph replay, its fallback, and the pinned input buffers."""

import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from edgeyolo_core import Detector, Pipeline, UserError
from edgeyolo_core.backends.tensorrt import engine
from fixtures.nvidia import ONLY_TENSORRT_8, detect_once, get_fake_tensorrt_pythonpath
from fixtures.spot_model import BLUE, create_spot_image

pytestmark = ONLY_TENSORRT_8
INPUT_SHAPE = (1, 384, 640, 3)
COLUMNS = range(10, 22)
EXPECTED_LEFT_EDGES = list(range(30, 126, 8))


@pytest.fixture
def libcuda(fake_gpu):
    return sys.modules["pycuda.libcuda"]


@pytest.fixture
def detector(fake_gpu, spot_model):
    with Detector(spot_model, input_size="640x384") as detector:
        detector.warm_up()
        yield detector


def forbid_staging_copy(monkeypatch):
    monkeypatch.setattr(engine, "np", type("NumpyWithoutCopy", (), {"asarray": staticmethod(np.asarray)}))


def detect_left_edges(detector):
    return [round(detector(create_spot_image(spots=[(column, 10, BLUE)])).xyxy[0, 0]) for column in COLUMNS]


def detect_left_edges_with_pipeline(detector):
    results = []
    with Pipeline(detector, results.append) as pipeline:
        for column in COLUMNS:
            pipeline.submit(create_spot_image(spots=[(column, 10, BLUE)]))
    return [round(result.detections.xyxy[0, 0]) for result in results]


@pytest.mark.parametrize(
    ("run_detection", "thread_name"), [(detect_left_edges, None), (detect_left_edges_with_pipeline, "inference")]
)
def test_frame_needs_one_graph_launch_and_no_staging_copy(
    fake_gpu, libcuda, detector, monkeypatch, run_detection, thread_name
):
    monkeypatch.delattr(fake_gpu.trt.IExecutionContext, "execute_async_v3")
    forbid_staging_copy(monkeypatch)
    libcuda.launches.clear()
    fake_gpu.cuda.calling_thread_names.clear()
    assert run_detection(detector) == EXPECTED_LEFT_EDGES
    assert len(libcuda.launches) == len(COLUMNS)
    assert fake_gpu.cuda.calling_thread_names == {thread_name or threading.current_thread().name}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("cuStreamBeginCapture_v2", "cuStreamBeginCapture_v2 returned 1 (CUDA_ERROR_INVALID_VALUE)"),
        ("capture", "cuStreamEndCapture returned 901 (CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)"),
        ("cuGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags returned 1"),
        ("cuGraphLaunch", "cuGraphLaunch returned 1"),
        ("old driver", "has no cuGraphInstantiateWithFlags"),
        ("stale graph", "differs from that of a direct enqueue"),
    ],
)
def test_engine_falls_back_to_direct_enqueue_when_graph_fails(fake_gpu, spot_model, monkeypatch, caplog, fault, reason):
    detect_once(spot_model)
    monkeypatch.setenv("FAKE_FAULT", fault)
    with Detector(spot_model) as detector:
        assert detect_left_edges_with_pipeline(detector) == EXPECTED_LEFT_EDGES
    assert reason in caplog.text


def test_dla_engine_uses_direct_enqueue_without_warning(libcuda, spot_model, caplog):
    with Detector(spot_model, dla_core=0) as detector:
        assert detect_left_edges(detector) == EXPECTED_LEFT_EDGES
    assert libcuda.launches == []
    assert "layer by layer" not in caplog.text


def test_failed_launch_raises_instead_of_returning_previous_result(detector, monkeypatch):
    detector(create_spot_image())
    monkeypatch.setenv("FAKE_FAULT", "cuGraphLaunch")
    with pytest.raises(UserError, match="cuGraphLaunch returned 1"):
        detector(create_spot_image())


@pytest.mark.parametrize(("batch", "camera_count"), [(1, 3), (4, 2), (4, 3), (4, 4)])
def test_frames_of_several_cameras_need_no_staging_copy(fake_gpu, spot_model, monkeypatch, batch, camera_count):
    with Detector(spot_model, input_size="640x384", batch=batch) as detector:
        detector.warm_up()
        forbid_staging_copy(monkeypatch)
        frames = [create_spot_image(spots=[(column, 10, BLUE)]) for column in COLUMNS[:camera_count]]
        inputs, views = zip(*(detector.preprocess(frame, detector.backend.allocate_input) for frame in frames))
        candidates = detector.batcher.start_inference(*inputs)()
        left_edges = [detector.postprocess(rows[None], view).xyxy[0, 0] for rows, view in zip(candidates, views)]
    assert left_edges == pytest.approx(EXPECTED_LEFT_EDGES[:camera_count], abs=0.5)


def test_interpreter_exit_waits_for_frame_in_flight(fake_gpu, spot_model):
    program = (
        "import sys, threading, time, numpy, pycuda.driver as cuda; from edgeyolo_core import Detector, Pipeline\n"
        "entered = threading.Event()\n"
        "synchronize = cuda.Event.synchronize\n"
        "def synchronize_slowly(event): entered.set(); time.sleep(0.3); synchronize(event)\n"
        "cuda.Event.synchronize = synchronize_slowly\n"
        "Pipeline(Detector(sys.argv[1]), id, live=True).submit(numpy.zeros((32, 640, 3), 'uint8'))\n"
        "entered.wait()\n"
        # The frame's buffer is still leased, which is not a leak at exit.
        "cuda.memory = type('Memory', (dict,), {'__bool__': lambda _: False})(cuda.memory)"
    )
    environment = {**os.environ, "PYTHONPATH": get_fake_tensorrt_pythonpath(), "FAKE_ABORTS": "1"}
    assert subprocess.run([sys.executable, "-c", program, spot_model], env=environment).returncode == 0


def test_engine_adds_one_slot_when_all_are_leased(libcuda, detector):
    slot_count = len(libcuda.executables)
    leased = [detector.backend.allocate_input(INPUT_SHAPE) for _ in range(slot_count)]
    for value, images in enumerate(leased):
        images[:] = value
    assert detect_left_edges(detector) == EXPECTED_LEFT_EDGES
    assert len(libcuda.executables) == slot_count + 1
    assert [np.unique(images).tolist() for images in leased] == [[value] for value in range(slot_count)]


def test_leased_input_stays_allocated_after_close_until_dropped(fake_gpu, detector):
    views = [detector.backend.allocate_input(INPUT_SHAPE)[0, :8]]
    detector.close()
    assert any(np.shares_memory(views[0], block) for block in fake_gpu.cuda.memory.values())
    thread = threading.Thread(target=views.clear)
    thread.start()
    thread.join()
    gc.collect()
    assert fake_gpu.cuda.memory == {}
    assert fake_gpu.cuda.faults == []
