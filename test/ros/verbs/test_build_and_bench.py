import json
import re
from dataclasses import replace

import onnx
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.model_file.format import METADATA_KEY, ModelFile
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_ros.cli import main
from edgeyolo_ros.common.params_file import read_engine_parameters
from fixtures.datasets import write_files
from fixtures.jetson import install_fake_jetson
from fixtures.nvidia import ONLY_TENSORRT_8, detect_once


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_and_read_parameters(directory, text, node=None):
    """Write `text` as a parameters file, with "RP" expanded to "ros__parameters", and parse it for `node`."""
    (directory / "params.yaml").write_text(text.replace("RP", "ros__parameters"))
    return read_engine_parameters(directory / "params.yaml", node)


@pytest.mark.parametrize(
    ("text", "node", "precision"),
    [
        ("/**: {RP: {precision: fp32}}", None, "fp32"),
        ("detector: {RP: {precision: fp32}}", None, "fp32"),
        ("front: {detector: {RP: {precision: fp32}}}", None, "fp32"),
        ("/**/detector: {RP: {precision: fp32}}", "/a/b/detector", "fp32"),
        ("/*/eye: {RP: {precision: fp32}}", "front/eye", "fp32"),
        ("/**: {RP: {precision: fp16}}\n/a/detector: {RP: {precision: fp32}}", None, "fp32"),
        ("/a/detector: {RP: {precision: fp16}}\n/b/detector: {RP: {precision: fp32}}", "/b/detector", "fp32"),
        ("/**: {RP: {classes: [a]}}\ncamera: {RP: {precision: fp32}}", None, None),
    ],
)
def test_read_engine_parameters_selects_sections_of_node(tmp_path, text, node, precision):
    assert write_and_read_parameters(tmp_path, text, node).get("precision") == precision


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no ros__parameters for /detector: none"),
        ("precision: fp32", "precision is outside a node's parameter section"),
        ("RP: {precision: fp32}", "ros__parameters is outside a node's parameter section"),
        ("/**: {ros_parameters: {precision: fp32}}", "precision is outside a node's parameter section"),
        ("eye: {RP: {precision: fp32}}", "only for /eye. Name the node with --node"),
        ("/a/detector: {RP: {}}\n/b/detector: {RP: {}}", "Choose one with --node"),
        ("/**: {RP: {input_size: [640, 384]}}", "input_size must be a single value"),
    ],
)
def test_read_engine_parameters_rejects_ambiguous_or_malformed_file(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        write_and_read_parameters(tmp_path, text)


def test_read_engine_parameters_warns_of_misspelled_name_and_ignored_section(tmp_path, caplog):
    text = "/**: {RP: {precison: fp32, dla_core: 1, image_transport: raw}}\neye: {RP: {model: a}}"
    assert write_and_read_parameters(tmp_path, text) == {"dla_core": 1}
    section_warning, name_warning = caplog.messages
    assert "/eye is ignored" in section_warning
    assert "Did you mean 'precision'" in name_warning


@ONLY_TENSORRT_8
def test_build_options_override_params_file_and_engine_is_built_once(fake_gpu, spot_model, tmp_path, capsys, caplog):
    write_and_read_parameters(tmp_path, "/**: {RP: {model: absent.onnx, precision: fp16}}")
    options = ["--params", "params.yaml", "--precision", "fp32", "--camera", "1920x1080"]
    for _ in range(2):
        assert main(["build", str(spot_model), *options]) == 0
    assert "spot.onnx at 640x384 is in the cache" in capsys.readouterr().out
    assert "only if it is given the same precision and model too" in caplog.text
    detect_once(spot_model, precision="fp32")
    assert fake_gpu.list_builds() == ["fp32"]


@ONLY_TENSORRT_8
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Give that with --camera"),
        ("--camera 720p", "--camera is '720p', but must be WIDTHxHEIGHT"),
        ("--camera 64x64 --backend openvino", "Only TensorRT needs an engine"),
        ("--camera 64x64 --node a", "Give the file with --params"),
        ("--camera 64x64 --params absent.yaml", "absent.yaml: No such file"),
    ],
)
def test_build_rejects_invalid_options_before_building(fake_gpu, capsys, options, message):
    assert main(["build", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert fake_gpu.list_builds() == []


def test_build_fails_without_tensorrt(capsys):
    assert main(["build", "--camera", "64x64"]) == 1
    assert "TensorRT is not installed, and only it needs an engine" in capsys.readouterr().err


def test_bench_labels_models_of_same_file_name_by_path(spot_model, tmp_path, capsys):
    for directory in "ab":
        write_files(tmp_path, {f"{directory}/best.onnx": spot_model.read_bytes()})
    assert main(["bench", "a/best.onnx", "b/best.onnx", "--backend=onnxruntime", "--seconds=0.1", "--rounds=1"]) == 0
    assert re.search("a/best.onnx .*b/best.onnx", capsys.readouterr().out)


def test_bench_reports_published_throughput_for_matching_network_and_size(spot_model, tmp_path, capsys):
    model = ModelFile.read(spot_model)
    graph = model.to_onnx(None)
    info = replace(model.info, origin="edgeyolo_tiny from a.pth", default_wh=(416, 416))
    onnx.helper.set_model_props(graph, {METADATA_KEY: info.to_json()})
    onnx.save(graph, "tiny.onnx")
    options = ["--backend", "onnxruntime", "--seconds", "0.1", "--rounds", "2", "--json", "b.json"]
    assert main(["bench", str(spot_model), "tiny.onnx", *options]) == 0
    spot, tiny = json.loads((tmp_path / "b.json").read_text())["models"]
    assert (spot["published_hz"], tiny["published_hz"], tiny["input_wh"]) == (None, 136, [416, 416])
    rows = {line.split()[0]: line.split()[-2:] for line in capsys.readouterr().out.splitlines() if line}
    assert rows["published"] == ["-", "136"]
    assert rows["speed"] == ["1.00", f"{spot['latency_ms'] / tiny['latency_ms']:.2f}"]


@ONLY_TENSORRT_8
def test_on_a_jetson_bench_builds_engine_per_batch_size(fake_gpu, tmp_path, monkeypatch, capsys):
    install_fake_jetson(monkeypatch, tmp_path)
    assert main(["bench", "starter", "--size", "128x128", "--seconds", "0.1", "--rounds", "1"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("Jetson-AGX, power mode MODE_15W")
    assert all(fragment in output for fragment in ("starter.onnx", "TensorRT 8.5", "Batch 1, ms", "Batch 16, frames"))
    assert fake_gpu.list_builds() == ["fp16"] * 2


def test_bench_without_model_profiles_starter_and_needs_no_ros(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("edgeyolo_ros.verbs.bench.is_installed", lambda _: False)
    assert main(["bench", "--seconds", "0.05", "--json", "b.json"]) == 0
    (profile,) = json.loads((tmp_path / "b.json").read_text())["profiles"]
    assert (profile["model"], profile["camera_wh"]) == (str(STARTER_FILE), [1280, 720])
    output = capsys.readouterr().out
    assert f"{1000 / profile['detector_ms']:.1f} frames per second" in output
    assert "bench --nodes" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--rate", "5"], "--rate is for comparing nodes"), (["--camera", "64x64"], "are for --profile and --nodes")],
)
def test_bench_rejects_inapplicable_option_with_model(capsys, options, message):
    assert main(["bench", "starter", *options]) == 1
    assert message in capsys.readouterr().err


def test_bench_rejects_unwritable_output_before_benchmarking(capsys):
    assert main(["bench", "starter", "--seconds", "999", "--json", "/dev/null/b.json"]) == 1
    assert "Cannot write /dev/null/b.json: Not a directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plot", "b.txt"], "must end in one of .png"),
        (["--parts", "start", "--plot", "b.png"], "nothing to plot"),
        (["--parts", "rate", "--memory-of", "starter"], "for the parts `edgeyolo` and `start`"),
        (["--nodes", "--camera", "wide"], "must be WIDTHxHEIGHT"),
        (["--parts", "rate"], "rclpy is not installed"),
    ],
)
def test_bench_rejects_invalid_node_comparison_before_starting(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("edgeyolo_ros.verbs.bench.is_installed", lambda _: False)
    assert main(["bench", *options]) == 1
    assert message in capsys.readouterr().err
