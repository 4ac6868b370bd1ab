import logging
import os
import subprocess
import sys

import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends import auto_selection, registry


@pytest.fixture
def both_cpu_backends(monkeypatch):
    if "openvino" not in registry.list_installed_backends():
        pytest.skip("needs openvino")
    monkeypatch.setattr(registry, "list_installed_backends", lambda: ["openvino", "onnxruntime"])


def test_auto_benchmarks_cpu_backends_once_and_logs_selection(spot_model, cache_directory, caplog, both_cpu_backends):
    caplog.set_level(logging.INFO, "edgeyolo_core")
    first, second = (Detector(spot_model).backend for _ in range(2))
    assert first.display_name == second.display_name
    assert caplog.text.count("Benchmarked openvino at") == 1
    assert caplog.text.count(f"spot.onnx on {first.display_name}") == 2


@pytest.mark.parametrize(("openvino_latency_s", "expected_name"), [(1, "OpenVINO"), (3, "ONNX Runtime")])
def test_auto_selects_backend_with_lower_latency(
    spot_model, cache_directory, monkeypatch, both_cpu_backends, openvino_latency_s, expected_name
):
    monkeypatch.setattr(
        auto_selection, "run_in_child_process", lambda *_: {"openvino": openvino_latency_s, "onnxruntime": 2}
    )
    assert Detector(spot_model).backend.display_name == expected_name


def test_auto_benchmarks_again_for_another_core_count(spot_model, cache_directory, monkeypatch, both_cpu_backends):
    latencies_s = iter([{"openvino": 1, "onnxruntime": 2}, {"openvino": 2, "onnxruntime": 1}])
    monkeypatch.setattr(auto_selection, "run_in_child_process", lambda *_: next(latencies_s))
    for cores, expected_name in (({0, 1}, "OpenVINO"), ({0}, "ONNX Runtime"), ({2, 3}, "OpenVINO")):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: cores)
        assert Detector(spot_model).backend.display_name == expected_name


def test_auto_skips_unimportable_backend_and_logs_reason(
    spot_model, cache_directory, tmp_path, monkeypatch, caplog, both_cpu_backends
):
    (tmp_path / "openvino.py").write_text("raise ImportError('libtbb.so.12: cannot open shared object file')")
    monkeypatch.syspath_prepend(str(tmp_path))
    assert Detector(spot_model).backend.display_name == "ONNX Runtime"
    assert "OpenVINO is installed but cannot be imported (libtbb.so.12" in caplog.text


def test_detector_rejects_backend_that_is_not_installed(spot_model, monkeypatch):
    monkeypatch.setattr(registry, "list_installed_backends", lambda: ["onnxruntime"])
    with pytest.raises(UserError, match=r"tensorrt, which is not installed.*use onnxruntime"):
        Detector(spot_model, backend="tensorrt")


def test_list_installed_backends_ignores_plain_directory_named_tensorrt(tmp_path, monkeypatch):
    (tmp_path / "tensorrt").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert "tensorrt" not in registry.list_installed_backends()


def test_detection_imports_neither_torch_nor_telemetry(spot_model, cpu_backend):
    program = (
        "import os, sys, numpy; from edgeyolo_core import Detector\n"
        f"Detector({str(spot_model)!r}, backend={cpu_backend!r})(numpy.zeros((9, 9, 3), 'uint8'))\n"
        "assert 'onnxruntime' not in sys.modules or os.environ['ORT_DISABLE_TELEMETRY'] == '1'\n"
        "print(*sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    modules = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment).split()
    assert cpu_backend in modules
    assert not {"torch", "rclpy", "openvino_telemetry"}.intersection(modules)
