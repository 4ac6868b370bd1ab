import re

import pytest

from edgeyolo_ros.cli import main
from edgeyolo_ros.system import health_checks
from edgeyolo_ros.system.jetson import BoardInfo
from fixtures.doctor import parse_doctor_report
from fixtures.jetson import install_fake_jetson
from fixtures.nvidia import ONLY_TENSORRT_8


def shadow_modules(monkeypatch, directory, **sources):
    for name, source in sources.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(str(directory))


@ONLY_TENSORRT_8
def test_doctor_describes_xavier_and_detects_with_tensorrt(fake_gpu, tmp_path, monkeypatch, capsys):
    install_fake_jetson(monkeypatch, tmp_path)
    # The installed NumPy may be too new for JetPack 5. That check has its own test.
    monkeypatch.setitem(health_checks._LIBRARY_CHECKS, "numpy", ("NumPy", health_checks._accept_any_version))
    main(["doctor"])
    report = parse_doctor_report(capsys)
    assert report["Board"] == ("ok", "Jetson-AGX")
    assert report["JetPack"] == ("ok", "5.1.2 (Linux for Tegra 35.4.1)")
    assert re.match("MODE_15W.*sudo nvpmodel -m", report["Power mode"][1])
    assert re.search("from pip.*pip uninstall opencv-python-headless", report["OpenCV"][1])
    assert report["pycuda"] == ("ok", "2022.2.2, on Xavier (sm_72)")
    assert report["TensorRT"] == ("ok", "8.5.2.2")
    assert report["DLA"] == ("ok", "cores: 2")
    assert re.match("a person.* on TensorRT 8.5.2.2", report["Detection"][1])


def test_doctor_reports_fault_and_hint_for_missing_or_crashing_library(tmp_path, monkeypatch, capsys):
    install_fake_jetson(monkeypatch, tmp_path, "R32 (release), REVISION: 7.1")
    shadow_modules(monkeypatch, tmp_path, numpy="raise ImportError('no BLAS')", cv2="import os; os.abort()")
    assert main(["doctor"]) == 1
    report = parse_doctor_report(capsys)
    assert report["JetPack"] == ("FAULT", "4 (Linux for Tegra 32.7.1) Flash JetPack 5.1 or later, for TensorRT 8.5.")
    assert re.match("failed to load: no BLAS.*requirements/jetson.txt", report["NumPy"][1])
    assert re.search("signal 6.*apt install libopencv-python", report["OpenCV"][1])
    assert re.match("not found.*python3-libnvinfer.*--system-site-packages", report["TensorRT"][1])
    assert report["pycuda"][0] == "FAULT"
    assert report["Detection"][1].startswith("skipped")


@ONLY_TENSORRT_8
def test_doctor_reports_detection_fault_when_engine_fails_validation(fake_gpu, monkeypatch, capsys):
    monkeypatch.setenv("FAKE_FAULT", "swapped channels")
    assert main(["doctor"]) == 1
    level, text = parse_doctor_report(capsys)["Detection"]
    assert level == "FAULT"
    assert "failed validation" in text


@pytest.mark.parametrize(
    ("assess_library", "probe", "l4t", "expected_level"),
    [
        (health_checks._assess_numpy, {"version": "1.23.5"}, "35.4.1", "ok"),
        (health_checks._assess_numpy, {"version": "1.24.4"}, "35.4.1", "warning"),
        (health_checks._assess_numpy, {"version": "1.26.4"}, "36.4.3", "ok"),
        (health_checks._assess_numpy, {"version": "2.2.6"}, "36.4.3", "FAULT"),
        (health_checks._assess_numpy, {"version": "2.2.6"}, "", "ok"),
        (health_checks._assess_opencv, {"version": "4.1.1", "wheels": []}, "35.4.1", "FAULT"),
        (health_checks._assess_opencv, {"version": "4.5.4", "wheels": []}, "35.4.1", "ok"),
        (health_checks._assess_tensorrt, {"version": "8.4.1.5"}, "35.1.0", "FAULT"),
        (health_checks._assess_vision_msgs, {"layout": "Foxy"}, "35.4.1", "ok"),
        (health_checks._assess_vision_msgs, {"layout": "Humble"}, "35.4.1", "warning"),
    ],
)
def test_library_assessment_depends_on_board_and_distro(monkeypatch, assess_library, probe, l4t, expected_level):
    monkeypatch.setenv("ROS_DISTRO", "foxy")
    assert assess_library(probe, BoardInfo("", l4t, "")).level == expected_level


@pytest.mark.parametrize(
    ("machine", "version", "expected_level"),
    [
        ("aarch64", "1.18.1", "ok"),
        ("aarch64", "1.19.2", "warning"),
        ("aarch64", "1.26.0", "warning"),
        ("aarch64", "1.27.0", "ok"),
        ("x86_64", "1.19.2", "ok"),
    ],
)
def test_doctor_flags_onnxruntime_that_aborts_with_offline_cores(monkeypatch, machine, version, expected_level):
    monkeypatch.setattr(health_checks.platform, "machine", lambda: machine)
    assessment = health_checks._assess_onnxruntime({"version": version}, BoardInfo("", "35.4.1", ""))
    assert assessment.level == expected_level
    assert ("requirements/jetson.txt" in assessment.hint) == (expected_level == "warning")
