"""Each verb's outputs after SIGKILL or a full disk. Training and downloads have these tests in their own modules."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rosbags")

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.streams.sinks import open_sink
from edgeyolo_core.streams.sources import open_source
from edgeyolo_ros.cli import main
from fixtures.bags import STORAGES, write_camera_bag
from fixtures.datasets import write_files
from fixtures.interruptions import kill_at_audit_event, limit_file_size, list_file_names
from fixtures.nvidia import ONLY_TENSORRT_8
from fixtures.spot_model import BLUE, RED, create_spot_image

NOISE_FRAMES = list(np.random.default_rng(0).integers(0, 256, (4, 96, 128, 3), np.uint8))
CPU_BACKEND_FLAGS = ("--backend", "onnxruntime")


@pytest.fixture(autouse=True)
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def run_with_size_limit(capsys):
    def run_and_get_error(max_file_bytes, *arguments):
        with limit_file_size(max_file_bytes):
            assert main([str(argument) for argument in arguments]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    return run_and_get_error


def test_interrupted_export_keeps_previous_file(spot_model, output_directory, run_with_size_limit):
    arguments = ["export", str(spot_model), "-o", "out/m.onnx"]
    (output_directory / "m.onnx").write_text("old")
    kill_at_audit_event("os.rename", "m.onnx", *arguments)
    assert (len(list_file_names(output_directory)), (output_directory / "m.onnx").read_text()) == (2, "old")
    assert run_with_size_limit(4000, *arguments).endswith(
        "out/m.onnx: File too large. Free disk space, or write elsewhere."
    )
    assert (list_file_names(output_directory), (output_directory / "m.onnx").read_text()) == (["m.onnx"], "old")
    assert main(arguments) == 0
    assert ModelFile.read(output_directory / "m.onnx").info.classes == ("blue", "green", "red")


def test_export_removes_temporary_files_of_killed_quantization(spot_model, output_directory, monkeypatch):
    write_camera_bag(
        Path("in"), [create_spot_image((640, 96), [(20, 5, RED)]), create_spot_image((640, 96), [(60, 5, BLUE)])]
    )
    assert main(["label", str(spot_model), "in", "--out", "data", *CPU_BACKEND_FLAGS]) == 0
    monkeypatch.setenv("TMPDIR", str(output_directory))
    monkeypatch.setattr(tempfile, "tempdir", str(output_directory))
    arguments = ["export", str(spot_model), "-o", "m.onnx", "--precision"]
    kill_at_audit_event("open", "int8.onnx", *arguments, "int8", "--data", "data")
    assert list(output_directory.rglob("spot.onnx"))
    assert main([*arguments, "fp16"]) == 0
    assert list_file_names(output_directory) == []


@ONLY_TENSORRT_8
def test_interrupted_build_keeps_engine_cache_intact(fake_gpu, spot_model, cache_directory, run_with_size_limit):
    arguments = ["build", str(spot_model), "--camera"]
    assert main([*arguments, "640x160"]) == 0
    original_cache = {path: path.read_bytes() for path in (cache_directory / "engines").iterdir()}
    kill_at_audit_event("os.rename", ".engine", *arguments, "640x96")
    assert len(list_file_names(cache_directory / "engines")) == len(original_cache) + 1
    assert ".engine: File too large. Set EDGEYOLO_CACHE" in run_with_size_limit(4000, *arguments, "640x96")
    assert {path: path.read_bytes() for path in (cache_directory / "engines").iterdir()} == original_cache
    assert main([*arguments, "640x96"]) == 0
    assert len(list(cache_directory.rglob("*.engine"))) == 2


def test_interrupted_label_leaves_no_partial_dataset(spot_model, output_directory, run_with_size_limit):
    arguments = [
        "label",
        str(spot_model),
        str(write_camera_bag(Path("in"), NOISE_FRAMES)),
        "--out",
        "out/data",
        *CPU_BACKEND_FLAGS,
    ]
    kill_at_audit_event("os.rename", "instances_default.json", *arguments)
    assert (len(list(output_directory.rglob("images/default/*.jpg"))), (output_directory / "data").exists()) == (
        4,
        False,
    )
    assert "Cannot write out/data: File too large" in run_with_size_limit(4000, *arguments)
    assert list_file_names(output_directory) == []
    assert main(arguments) == 0
    assert len(read_dataset(output_directory / "data").splits["train"]) == 4


@pytest.mark.parametrize("storage", STORAGES)
def test_out_bag_write_error_names_bag_and_leaves_nothing(spot_model, output_directory, run_with_size_limit, storage):
    bag = write_camera_bag(Path("in"), NOISE_FRAMES, storage)
    assert "Cannot write out/bag: " in run_with_size_limit(
        100_000, "detect", spot_model, bag, "--out-bag", "out/bag", *CPU_BACKEND_FLAGS
    )
    assert list_file_names(output_directory) == []


def test_out_bag_is_not_committed_when_video_verification_fails(
    spot_model, output_directory, run_with_size_limit, monkeypatch
):
    monkeypatch.setattr(
        "edgeyolo_core.streams.sinks._VideoWriter.verify_output", lambda _: Path("/dev/full").write_text("x")
    )
    arguments = [
        "detect",
        spot_model,
        write_camera_bag(Path("in"), NOISE_FRAMES),
        "--out-bag",
        "out/bag",
        "--out",
        "out/annotated.avi",
    ]
    assert "Cannot write out/annotated.avi" in run_with_size_limit(10**9, *arguments, *CPU_BACKEND_FLAGS)
    assert list_file_names(output_directory) == []


def test_json_write_error_names_json_file_among_several_outputs(spot_model, output_directory, run_with_size_limit):
    bag = write_camera_bag(Path("in"), [np.zeros((8, 8, 3), np.uint8)] * 300)
    arguments = [
        "detect",
        spot_model,
        bag,
        "--json",
        "out/a.jsonl",
        "--out",
        "out/annotated.mp4",
        "--size",
        "64x64",
        *CPU_BACKEND_FLAGS,
    ]
    (output_directory / "a.jsonl").write_text("old")
    assert "Cannot write out/a.jsonl: File too large" in run_with_size_limit(5000, *arguments)
    assert (list_file_names(output_directory), (output_directory / "a.jsonl").read_text()) == (["a.jsonl"], "old")


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4"])
@pytest.mark.parametrize("failure_mode", ["half", "last bytes", "temporary"])
def test_truncated_video_does_not_replace_complete_video(output_directory, suffix, failure_mode):
    source = replace(open_source(str(write_files(Path("in"), {"a.png": (8, 8)}))), rate_hz=5)
    path = output_directory / f"v{suffix}"

    def write_frames(frames):
        for frame in frames:
            sink(None, frame)

    with open_sink(path, source) as sink:
        write_frames(NOISE_FRAMES * 30)
    complete_video = path.read_bytes()
    max_file_bytes = {"half": len(complete_video) // 2, "last bytes": len(complete_video) - 9, "temporary": 10**9}[
        failure_mode
    ]

    def overwrite_video():
        nonlocal sink
        with limit_file_size(max_file_bytes), open_sink(path, source) as sink:
            with limit_file_size(5000 if failure_mode == "temporary" else max_file_bytes):
                write_frames(NOISE_FRAMES * 25)
            write_frames(NOISE_FRAMES * 5)

    with pytest.raises(UserError, match=f"Cannot write {path}"):
        overwrite_video()
    assert (list_file_names(output_directory), path.read_bytes()) == ([path.name], complete_video)
