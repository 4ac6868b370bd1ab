import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from edgeyolo_core.inference.tile_runner import list_input_sizes
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.tuning import measurement
from edgeyolo_core.tuning.search import Timing
from edgeyolo_ros.cli import main
from edgeyolo_ros.system.jetson import BoardInfo
from fixtures.cpu_backends import REFERENCE_BACKEND
from fixtures.nvidia import ONLY_TENSORRT_8
from fixtures.spot_model import write_with_metadata
from fixtures.tuning import write_spot_dataset

ONE_CANDIDATE = ["--backend", REFERENCE_BACKEND, "--size", "640x384", "--tile", "0"]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch, spot_model, cache_directory):
    write_spot_dataset(tmp_path / "data")
    shutil.copy(spot_model, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def machine(monkeypatch):
    """Runs the real measurements and counts them, but reports 10 ms per 640x384 input, or 5 ms in INT8."""
    state = SimpleNamespace(timing_count=0, evaluation_count=0, max_timing_count=100)
    time_pipeline, detect_in_camera_frames = measurement.time_pipeline, measurement.detect_in_camera_frames

    def simulate_timing(detector, frames, duration_s):
        if state.timing_count == state.max_timing_count:
            raise KeyboardInterrupt
        state.timing_count += 1
        time_pipeline(detector, frames, duration_s)
        sizes_wh = list_input_sizes(detector.model, detector.backend_settings, frames[0].shape[1::-1])
        pixel_count = sum(width * height for width, height in sizes_wh)
        period_ms = pixel_count / (640 * 384) * (5 if detector.backend.precision == "int8" else 10)
        return Timing(1000 / period_ms, period_ms)

    def count_evaluation(*arguments):
        state.evaluation_count += 1
        return detect_in_camera_frames(*arguments)

    monkeypatch.setattr(measurement, "time_pipeline", simulate_timing)
    monkeypatch.setattr(measurement, "detect_in_camera_frames", count_evaluation)
    return state


def run_tune(*flags):
    defaults = ["--data", "data", "--camera", "960x540", "--rate", "0.01", "--seconds", "0", "-o", "p.yaml"]
    return main(["tune", "m.onnx", *defaults, *flags])


def read_parameters(path="p.yaml"):
    return yaml.safe_load(Path(path).read_bytes())["/**"]["ros__parameters"]


def test_tune_selects_input_size_with_best_ap_on_camera_frames(machine, tmp_path, capsys):
    Path("p.yaml").write_text("mine")
    assert run_tune("--backend", REFERENCE_BACKEND, "--threads", "1", "--classes", "red") == 0
    assert read_parameters() == {
        "model": str(tmp_path / "m.onnx"),
        "backend": REFERENCE_BACKEND,
        "precision": "fp32",
        "input_size": "640x384",
        "tile": 0,
        "threads": 1,
        "classes": ["red"],
    }
    assert "640x384: AP 100.0" in capsys.readouterr().out
    assert "m.onnx on data, 960x540 at 0.01 Hz" in Path("p.svg").read_text()
    assert Path("p.yaml.1.bak").read_text() == "mine"


def test_tune_writes_int8_model_beside_parameter_file_when_only_int8_holds_rate(machine, tmp_path):
    assert run_tune(*ONE_CANDIDATE, "--rate", "100", "-o", "out/p.yaml") == 0
    parameters = read_parameters("out/p.yaml")
    model_path = Path(parameters["model"])
    assert (model_path.parent, parameters["precision"]) == (tmp_path / "out", "int8")
    assert ModelFile.read(model_path).precision == "int8"


def test_tune_reports_best_rate_and_writes_nothing_when_rate_is_unreachable(machine, capsys):
    Path("p.yaml").write_text("mine")
    assert run_tune("--backend", REFERENCE_BACKEND, "--rate", "9000") == 1
    # 160x96 has a sixteenth of the pixels of 640x384, and the headroom is a fifth.
    assert f"The best rate is 1280.0 Hz, with {REFERENCE_BACKEND} fp32 160x96." in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().glob("p.*")} == {"p.yaml": "mine"}


def change_label(_):
    Path("data/labels/val/40.txt").write_text("0 0.5 0.75 0.16 0.2")


def change_power_mode(monkeypatch):
    monkeypatch.setattr(BoardInfo, "from_system", lambda: BoardInfo("Jetson-AGX", "", "10W"))


def corrupt_cache(_):
    for path in Path("cache").rglob("*.json"):
        path.write_bytes(b"\0")


@pytest.mark.parametrize(
    ("apply_change", "flags", "expected_count"),
    [
        (None, [], 1),
        (None, ["--rate", "5"], 1),
        (None, ["--camera", "1280x720"], 2),
        (lambda _: write_with_metadata("m.onnx", "m.onnx", origin="retrained"), [], 2),
        (lambda _: os.utime("data/images/val/40.png", (0, 0)), [], 2),
        (change_label, [], 2),
        (change_power_mode, [], 2),
        (corrupt_cache, [], 2),
    ],
    ids=["unchanged", "rate", "camera", "model", "image", "label", "machine", "corrupt cache"],
)
def test_interrupted_tune_reuses_only_valid_measurements(machine, monkeypatch, apply_change, flags, expected_count):
    # The second timing is the confirmation, which is never reused.
    machine.max_timing_count = 1
    assert run_tune(*ONE_CANDIDATE) == 130
    assert not Path("p.yaml").exists()
    if apply_change:
        apply_change(monkeypatch)
    machine.max_timing_count = 100
    assert run_tune(*ONE_CANDIDATE, *flags) == 0
    assert (machine.timing_count, machine.evaluation_count) == (expected_count + 1, expected_count)


def test_tune_after_completed_search_repeats_timings_but_not_evaluations(machine):
    assert (run_tune(*ONE_CANDIDATE), run_tune(*ONE_CANDIDATE)) == (0, 0)
    assert (machine.timing_count, machine.evaluation_count) == (4, 1)
    assert not list(Path().glob("*.bak"))


@ONLY_TENSORRT_8
def test_tune_on_tensorrt_builds_engines_that_parameter_file_needs(fake_gpu, machine, monkeypatch, tmp_path, caplog):
    assert run_tune("--size", "640x384", "--tile", "0", "--rate", "100", "-o", "robot é/p.yaml") == 0
    parameters = read_parameters("robot é/p.yaml")
    assert (parameters["backend"], parameters["precision"]) == ("tensorrt", "int8")
    builds = fake_gpu.list_builds()
    assert len(builds) == caplog.text.count("Loaded the engine") == 2
    monkeypatch.chdir("/")
    assert main(["build", "--params", str(tmp_path / "robot é/p.yaml")]) == 0
    assert fake_gpu.list_builds() == builds


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rate", "nan"], "rate is nan, but must be a number from 0.01"),
        (["--camera", "720p"], "--camera is '720p'"),
        (["--camera", ""], "--camera is empty"),
        (["-o", "m.onnx"], "must end in .yaml"),
        (["-o", "data/data.yaml"], "is in the dataset"),
        (["-o", "\udcff/p.yaml"], "is not UTF-8"),
        (["--size", "100x100"], "multiples of 32"),
        (["--classes", "rde"], "Did you mean 'red'"),
        (["--classes", "red", "rde"], "Did you mean 'red'"),
        (["--backend", REFERENCE_BACKEND, "--precision", "fp16"], "runs m.onnx in fp32"),
        ([*ONE_CANDIDATE, "--size", "160x96"], "has an AP of 0"),
    ],
)
def test_tune_rejects_invalid_arguments(flags, message, capsys):
    assert run_tune(*flags) == 1
    assert message in capsys.readouterr().err
    assert not list(Path().glob("p.*"))
