"""When engines are built, and what the cache contains afterwards."""

import errno
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends.tensorrt import build_progress
from edgeyolo_core.backends.tensorrt.bindings import get_tensorrt_logger
from edgeyolo_core.backends.tensorrt.engine_builder import build_engine
from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelFile
from fixtures.nvidia import ONLY_TENSORRT_8, detect_once, list_cached_files
from fixtures.spot_model import BOX, CLASSES, create_spot_image, write_spot_yolox
from fixtures.waiting import wait_until

pytestmark = ONLY_TENSORRT_8


@pytest.mark.parametrize(
    "change", ["nothing", "truncated", "wrong format", "version", "gpu", "driver", "model", "size", "precision"]
)
def test_engine_is_rebuilt_only_when_cached_one_is_invalid(
    fake_gpu, spot_model, cache_directory, tmp_path, monkeypatch, change
):
    model_path = shutil.copy(spot_model, tmp_path / "model.onnx")
    detect_once(model_path)
    (engine_path,) = cache_directory.rglob("*.engine")
    settings = {}
    if change == "truncated":
        engine_path.write_bytes(engine_path.read_bytes()[:-100])
    elif change == "wrong format":
        engine_path.write_bytes(b"ptrt\0\0\xe8\n" * 99)
    elif change == "version":
        monkeypatch.setenv("FAKE_TENSORRT", f"{fake_gpu.trt.__version__}.1")
        monkeypatch.setattr(fake_gpu.trt, "__version__", f"{fake_gpu.trt.__version__}.1")
    elif change == "gpu":
        monkeypatch.setenv("FAKE_GPU", "another")
    elif change == "driver":
        # The driver is not in the cache key, so only a failed deserialization reveals this change.
        monkeypatch.setenv("FAKE_DRIVER", "another")
    elif change == "model":
        convert_model(write_spot_yolox(tmp_path / "source.onnx"), model_path, "yolox", CLASSES[::-1])
    elif change == "size":
        settings["input_size"] = "640x640"
    elif change == "precision":
        settings["precision"] = "fp32"
    assert detect_once(model_path, **settings).xyxy[0] == pytest.approx(BOX, abs=0.1)
    assert len(fake_gpu.list_builds()) == (1 if change == "nothing" else 2)


def test_frames_of_many_shapes_build_two_engines_with_one_timing_cache(fake_gpu, spot_model, cache_directory):
    with Detector(spot_model) as detector:
        for height in (360, 320, 480, 640, 200, 360, 400):
            assert detector(create_spot_image((640, height))).xyxy[0, :3] == pytest.approx(BOX[:3], abs=0.1)
    assert len(fake_gpu.list_builds()) == 2
    (timing_cache_path,) = cache_directory.rglob("*.timings")
    # The fake appends one "." for each build.
    assert timing_cache_path.read_bytes().endswith(b"\n..")


def test_concurrent_detectors_build_engine_once(fake_gpu, spot_model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "edgeyolo_core")
    monkeypatch.setenv("FAKE_BUILD_S", "1")
    # Both stay open until both have finished, so that neither frees memory while the other's stream is busy.
    with Detector(spot_model) as first, Detector(spot_model) as second, ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(detector, create_spot_image()) for detector in (first, second)]
        assert [future.result().names for future in futures] == [["red"]] * 2
    assert fake_gpu.list_builds() == ["fp16"]
    assert "Waiting for another process" in caplog.text


def test_cancelling_build_and_lock_wait_leaves_cache_empty(fake_gpu, spot_model, cache_directory, monkeypatch):
    monkeypatch.setenv("FAKE_BUILD_S", "200")
    stop_builder = threading.Event()
    stop_waiter = threading.Event()
    builder = Detector(spot_model, stop=stop_builder)
    waiter = Detector(spot_model, stop=stop_waiter)
    with builder, waiter, ThreadPoolExecutor(2) as pool:
        builder_future = pool.submit(builder, create_spot_image())
        wait_until(fake_gpu.list_builds)
        waiter_future = pool.submit(waiter, create_spot_image())
        wait_until(lambda: builder.backend.activity == waiter.backend.activity == "building engine")
        for stop, future in ((stop_waiter, waiter_future), (stop_builder, builder_future)):
            stop.set()
            assert isinstance(future.exception(30), Cancelled)
    assert list_cached_files(cache_directory) == []


def test_build_progress_logs_number_of_timed_convolutions(fake_gpu, spot_model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "edgeyolo_core")
    monkeypatch.setenv("FAKE_BUILD_S", "1.2")
    monkeypatch.setattr(build_progress, "_LOG_PERIOD_S", 0.02)
    build_engine(fake_gpu.trt, ModelFile.read(spot_model).to_onnx((1, 64, 64, 3)), "fp16")
    assert "elapsed, 2 of 6 convolutions timed" in caplog.text
    assert "elapsed, 6 of 6 convolutions timed" in caplog.text


def test_build_progress_restarts_count_after_calibration(fake_gpu, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "edgeyolo_core")
    monkeypatch.setattr(build_progress, "_LOG_PERIOD_S", 0.02)
    logger = get_tensorrt_logger(fake_gpu.trt)
    messages = ("Timing Runner: a", "Timing Runner: b", "Calibration completed in 9.5 seconds.", "Timing Runner: a")
    with build_progress.BuildProgressMonitor(logger, ["a", "b"]):
        for message in messages:
            logger.log(fake_gpu.trt.ILogger.Severity.INFO, message)
        caplog.clear()
        wait_until(lambda: "elapsed, 1 of 2 convolutions timed" in caplog.text)


@pytest.mark.parametrize(
    ("message", "expected_level"),
    [
        ("onnx2trt_utils.cpp:403: One or more weights outside the range of INT32 was clamped", "DEBUG"),
        ("- 68 weights are affected by this issue: Detected subnormal FP16 values.", "DEBUG"),
        ("No implementation of layer w + w_QuantizeLinear + Conv_1 obeys the requested constraints.", "DEBUG"),
        ("No implementation of layer Exp_9 obeys the requested constraints.", "WARNING"),
        ("Tactic Device request: 2100MB Available: 1024MB. Device memory is insufficient to use tactic.", "WARNING"),
    ],
)
def test_logger_demotes_only_routine_warnings(fake_gpu, caplog, message, expected_level):
    caplog.set_level(logging.DEBUG, "edgeyolo_core")
    get_tensorrt_logger(fake_gpu.trt).log(fake_gpu.trt.ILogger.Severity.WARNING, message)
    assert [record.levelname for record in caplog.records] == [expected_level]


def test_full_cache_disk_is_reported_before_build(fake_gpu, spot_model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(UserError, match=r"has 0\.0 MB free.*Set EDGEYOLO_CACHE"):
        detect_once(spot_model)
    assert fake_gpu.list_builds() == []


def test_disk_full_during_engine_write_leaves_no_partial_files(fake_gpu, spot_model, cache_directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stale_directory = cache_directory / "engines/.edgeyolo-killed.partial"
    stale_directory.mkdir(parents=True)
    (stale_directory / "a.engine").write_bytes(b"truncated")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(UserError, match=r"No space left on device\. Set EDGEYOLO_CACHE"):
        detect_once(spot_model)
    assert list_cached_files(cache_directory) == []


def test_read_only_cached_engine_is_not_rebuilt_after_out_of_memory_error(
    fake_gpu, spot_model, cache_directory, monkeypatch
):
    detect_once(spot_model)
    # Every write is preceded by acquiring the lock, which now fails even for root.
    (cache_directory / "engines/.lock").unlink()
    (cache_directory / "engines/.lock").mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("FAKE_FAULT", "load memory")
        with pytest.raises(UserError, match=r"cannot load the engine.*GPU is out of memory"):
            detect_once(spot_model)
    assert detect_once(spot_model).names == ["red"]
    assert fake_gpu.list_builds() == ["fp16"]
