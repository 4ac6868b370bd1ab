import fcntl
import gc
import os
import platform
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import cv2
import hypothesis
import pytest

from edgeyolo_core.backends.registry import list_installed_backends
from edgeyolo_core.common.dependencies import is_installed
from edgeyolo_core.export.convert import convert_model
from fixtures.loopback import restrict_dds_to_loopback
from fixtures.nvidia import use_fake_tensorrt
from fixtures.paths import SHARED_DIRECTORY
from fixtures.spot_model import CLASSES, write_spot_yolox

restrict_dds_to_loopback()
os.environ.update(
    # Foxy to Humble always check message fields; Jazzy only on request.
    ROS_PYTHON_CHECK_FIELDS="1",
    ORT_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
)
if platform.machine() == "x86_64":
    # With AVX512-BF16, training would use bfloat16, whose rounding exceeds the tolerances of the FP32 tests.
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
if "PYTEST_XDIST_WORKER" in os.environ:
    # torch's threads spin-wait for each other, which is very slow on cores that several workers share.
    os.environ["OMP_NUM_THREADS"] = "1"

# The default profile is deterministic. `--hypothesis-profile deep` draws many more examples, and new ones each run.
HYPOTHESIS_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("seeded", derandomize=True, **HYPOTHESIS_SETTINGS)
hypothesis.settings.register_profile("deep", derandomize=False, max_examples=5000, **HYPOTHESIS_SETTINGS)
hypothesis.settings.load_profile("seeded")

INHERITS_CPU_LOCK = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail if any test is skipped.")


def needs_exclusive_cpu(item):
    return bool(item and item.get_closest_marker("exclusive"))


@lru_cache(maxsize=None)
def open_lock_file(path):
    return os.open(path, os.O_CREAT | os.O_WRONLY)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Hold a readers-writer lock across xdist workers: exclusive for consecutive `exclusive` tests, else shared.

    The turnstile lock prevents writer starvation.
    """
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return (yield)
    lock_directory = Path(item.config.option.basetemp).parent
    turnstile_lock = open_lock_file(lock_directory / "turnstile.lock")
    cpu_lock = open_lock_file(lock_directory / "cpu.lock")
    if not item.stash.get(INHERITS_CPU_LOCK, False):
        fcntl.flock(turnstile_lock, fcntl.LOCK_EX)
        fcntl.flock(cpu_lock, fcntl.LOCK_EX if needs_exclusive_cpu(item) else fcntl.LOCK_SH)
        fcntl.flock(turnstile_lock, fcntl.LOCK_UN)
    try:
        return (yield)
    finally:
        if needs_exclusive_cpu(item) and needs_exclusive_cpu(nextitem):
            nextitem.stash[INHERITS_CPU_LOCK] = True
        else:
            fcntl.flock(cpu_lock, fcntl.LOCK_UN)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # A file's tests share their fixtures, so they run on one worker.
        item.add_marker(pytest.mark.xdist_group("exclusive" if needs_exclusive_cpu(item) else item.path.stem))
    is_supported_by_marker = {
        "gpu": "tensorrt" in list_installed_backends(),
        "launch": is_workspace_sourced(),
        "opencv4": cv2.__version__.startswith("4."),
    }
    for marker, is_supported in is_supported_by_marker.items():
        # With `-m MARKER`, the tests run regardless, so that a missing dependency is a failure.
        if not is_supported and config.option.markexpr != marker:
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


def is_workspace_sourced():
    prefixes = os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)
    return is_installed("launch_ros") and any(Path(prefix, "lib/edgeyolo_ros").is_dir() for prefix in prefixes)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def _isolated_directories(tmp_path_factory):
    os.environ["EDGEYOLO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["ROS_LOG_DIR"] = str(tmp_path_factory.mktemp("ros_log"))


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The path of an empty EDGEYOLO_CACHE for this test."""
    monkeypatch.setenv("EDGEYOLO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shared_directory():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip(f"needs the reference data in {SHARED_DIRECTORY}")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def spot_model(tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("spot")
    convert_model(write_spot_yolox(directory / "source.onnx"), directory / "spot.onnx", "yolox", CLASSES)
    return directory / "spot.onnx"


@pytest.fixture(scope="session")
def fixed_size_model(tmp_path_factory) -> Path:
    """The spot model with a fixed input size of 416x416."""
    directory = tmp_path_factory.mktemp("fixed")
    convert_model(
        write_spot_yolox(directory / "source.onnx", 416, fixed_size=True), directory / "fixed.onnx", "yolox", CLASSES
    )
    return directory / "fixed.onnx"


@pytest.fixture(scope="session")
def yolox_nano(shared_directory, tmp_path_factory) -> Path:
    path = tmp_path_factory.mktemp("nano") / "nano.onnx"
    convert_model(shared_directory / "data/models/yolox_nano/yolox_nano.onnx", path, "yolox")
    return path


@pytest.fixture(params=["onnxruntime", "openvino"])
def cpu_backend(request):
    if request.param not in list_installed_backends():
        pytest.skip(f"needs {request.param}")
    return request.param


@pytest.fixture(params=["8.5.2.2", "11.4.0"])
def fake_gpu(request, monkeypatch, cache_directory, tmp_path):
    """Fake TensorRT on a Xavier or a discrete GPU. `list_builds()` lists the precision of each engine built so far."""
    monkeypatch.setenv("FAKE_GPU", "Xavier" if request.param.startswith("8") else "RTX 4090")
    build_log = tmp_path / "builds"
    build_log.touch()
    monkeypatch.setenv("FAKE_BUILDS", str(build_log))
    with use_fake_tensorrt(monkeypatch, request.param) as (trt, cuda):
        yield SimpleNamespace(trt=trt, cuda=cuda, list_builds=lambda: build_log.read_text().split()[::2])
        gc.collect()
        assert (cuda.faults, cuda.memory, cuda.count_open_contexts()) == ([], {}, 0)
