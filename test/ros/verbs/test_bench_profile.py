import json

import cv2
import onnx
import pytest

from edgeyolo_core.backends.tensorrt.profiling import compute_decoding_fraction
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.intermediate_outputs import remove_decoding, remove_top_k
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_ros.cli import main
from fixtures.nvidia import ONLY_TENSORRT_8
from fixtures.released import extract_file
from fixtures.spot_model import create_spot_image, write_with_metadata

STAGES = ["decode", "letterbox", "upload", "convolutions", "decoding", "download", "nms"]


def run_profile(tmp_path, *arguments):
    assert main(["bench", *map(str, arguments), "--profile", "--seconds=0.05", f"--json={tmp_path}/profile.json"]) == 0
    return json.loads((tmp_path / "profile.json").read_text())["profiles"]


def count_operators(model, operator):
    return sum(node.op_type == operator for node in model.graph.node)


def test_profile_on_cpu_reports_every_stage_for_each_model(tmp_path, capsys, cpu_backend, fixed_size_model):
    starter, fixed = run_profile(tmp_path, "starter", fixed_size_model, "--backend", cpu_backend, "--camera", "640x480")
    assert (starter["camera_wh"], starter["input_wh"], fixed["input_wh"]) == ([640, 480], [416, 320], [416, 416])
    assert (list(starter["stages_ms"]), starter["detection_count"], starter["layers_ms"]) == (STAGES, 1, {})
    assert (starter["stages_ms"]["upload"], starter["stages_ms"]["download"]) == (0, 0)
    assert capsys.readouterr().out.count("In-graph decoding") == 2


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_profile_on_cpu_accepts_reduced_precision_file(tmp_path, cpu_backend, precision):
    path = extract_file(f"{precision}.onnx", tmp_path)
    (profile,) = run_profile(tmp_path, path, "--backend", cpu_backend)
    assert profile["backend"].endswith(precision)
    assert profile["stages_ms"]["convolutions"] > 0


def test_profile_runs_tiles_of_model_trained_for_tiles(tmp_path, spot_model):
    # The spot fills a cell only at native resolution, which the full frame does not have.
    cv2.imwrite(str(tmp_path / "frame.png"), create_spot_image((1152, 640)))
    model = write_with_metadata(spot_model, tmp_path / "tiled.onnx", tile=640)
    (profile,) = run_profile(tmp_path, model, "--camera", "1152x640", "--source", tmp_path / "frame.png")
    assert (list(profile["stages_ms"]), profile["detection_count"]) == ([*STAGES[:-1], "tiles", "nms"], 1)


def test_profile_on_tensorrt_runs_tiles(fake_gpu, tmp_path, spot_model):
    (profile,) = run_profile(tmp_path, write_with_metadata(spot_model, tmp_path / "tiled.onnx", tile=640))
    assert profile["stages_ms"]["tiles"] > 0


def test_bench_and_export_state_tile_size(tmp_path, capsys, spot_model):
    model = str(write_with_metadata(spot_model, tmp_path / "tiled.onnx", tile=320))
    assert main(["bench", model, "--size=64x64", "--seconds=0.02", "--rounds=1"]) == 0
    assert "tiled.onnx also runs once for each tile of 320 pixels" in capsys.readouterr().out
    assert main(["export", model, "-o", str(tmp_path / "copy.onnx")]) == 0
    assert "640x640, tiles of 320 pixels, fp32" in capsys.readouterr().out


def test_profile_on_tensorrt_lists_slowest_layers_and_builds_one_engine(fake_gpu, tmp_path, capsys, spot_model):
    (profile,) = run_profile(tmp_path, spot_model)
    # The fake reports 3 ms for a convolution and 1 ms for any other layer.
    graph = ModelFile.read(spot_model).to_onnx(None).graph
    convolution_names = [node.name for node in graph.node if node.op_type == "Conv"]
    assert list(profile["layers_ms"])[: len(convolution_names)] == convolution_names
    assert all(profile["stages_ms"][stage] > 0 for stage in STAGES)
    output = capsys.readouterr().out
    assert all(text in output for text in ("Slowest of", convolution_names[0], "Engine without a CUDA graph"))
    assert fake_gpu.list_builds() == ["fp16"]


@ONLY_TENSORRT_8
def test_profile_works_without_cuda_graph_on_dla(fake_gpu, tmp_path, spot_model):
    (profile,) = run_profile(tmp_path, spot_model, "--dla-core", 0)
    assert "DLA core 0" in profile["backend"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--source", "absent.jpg"], "absent.jpg"),
        (["--camera", "wide"], "must be WIDTHxHEIGHT"),
        (["--rate", "5"], "--rate is for comparing nodes"),
    ],
)
def test_profile_rejects_invalid_option(capsys, arguments, message):
    assert main(["bench", "--profile", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_compute_decoding_fraction_classifies_fused_layer_names():
    nodes = [("Cast", "cast"), ("Conv", "conv"), ("Sigmoid", "sigmoid"), ("Reshape", "reshape"), ("Concat", "concat")]
    graph = onnx.GraphProto()
    for index, (operator, name) in enumerate(nodes):
        graph.node.append(onnx.helper.make_node(operator, [f"t{index}"], [f"t{index + 1}"], name))
    subgraph_ms = {"cast": 1, "Reformatting CopyNode for Input Tensor 0 to conv": 2, "conv + PWN(sigmoid)": 4}
    decoding_ms = {"{ForeignNode[reshape...concat]}": 8, "t4 copy": 16}
    assert compute_decoding_fraction({**subgraph_ms, **decoding_ms}, graph) == pytest.approx(24 / 31)


@pytest.mark.parametrize(("truncate_graph", "argmax_count"), [(remove_decoding, 0), (remove_top_k, 1)])
def test_truncated_graph_keeps_every_convolution_and_drops_top_k(truncate_graph, argmax_count):
    model = truncate_graph(ModelFile.read(STARTER_FILE).to_onnx((1, 64, 96, 3)))
    assert [count_operators(model, name) for name in ("Conv", "TopK", "ArgMax")] == [92, 0, argmax_count]
    assert [output.name for output in model.graph.output] == ["candidates"]
