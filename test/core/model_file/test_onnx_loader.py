"""ONNX files that refer to other files or exceed a limit."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core import Detector, UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_ros.cli import main
from fixtures.canary import create_canary_file
from fixtures.memory_limit import capture_cli_error
from fixtures.nvidia import use_fake_tensorrt
from fixtures.spot_model import CLASSES, create_spot_image, write_spot_yolox

CANARY_NAME = "canary.bin"
ONNX_SOURCE_FORMATS = ["ppyoloe-plus", "ultralytics", "yolov7", "yolox"]
EXTERNAL_DATA_MESSAGE = "stores weights as external data"


def create_external_tensor(name="extra"):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=CANARY_NAME)
    return tensor


def create_sparse_tensor(values, size=1):
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([0])), [size])


def create_external_constant(name="extra"):
    return helper.make_node("Constant", [], [name], value=create_external_tensor(name))


def wrap_in_subgraph(node):
    inner = helper.make_graph([node], "inner", [], [helper.make_tensor_value_info("inner", TensorProto.FLOAT, [1])])
    condition = helper.make_node("Constant", [], ["condition"], value=numpy_helper.from_array(np.array(True)))
    return [condition, helper.make_node("If", ["condition"], ["extra"], then_branch=inner, else_branch=inner)]


def wrap_in_function(model, node):
    model.functions.append(helper.make_function("local", "F", ["x"], ["extra"], [node], model.opset_import))
    model.opset_import.add(domain="local", version=1)
    model.ir_version = 8
    return [helper.make_node("F", ["original"], ["extra"], domain="local")]


def create_vendor_nodes(model):
    model.opset_import.add(domain="com.microsoft", version=1)
    attributes = {"domain": "com.microsoft", "embed_mode": 0, "ep_cache_context": CANARY_NAME}
    return [helper.make_node("EPContext", ["original"], ["extra"], **attributes)]


INLINE_TENSOR = numpy_helper.from_array(np.float32([1]), "extra")
# For each: a function that defines the tensor "extra" in a model or returns the nodes that do, and the expected error.
UNSAFE_FEATURES = {
    "initializer": (lambda model: model.graph.initializer.extend([create_external_tensor()]), EXTERNAL_DATA_MESSAGE),
    "constant": (lambda model: [create_external_constant()], EXTERNAL_DATA_MESSAGE),
    "sparse": (
        lambda model: model.graph.sparse_initializer.extend([create_sparse_tensor(create_external_tensor())]),
        EXTERNAL_DATA_MESSAGE,
    ),
    "subgraph": (lambda model: wrap_in_subgraph(create_external_constant("inner")), EXTERNAL_DATA_MESSAGE),
    "function": (lambda model: wrap_in_function(model, create_external_constant()), EXTERNAL_DATA_MESSAGE),
    "vendor": (
        create_vendor_nodes,
        "the operator 'EPContext' of 'com.microsoft', and only standard ONNX operators are supported",
    ),
    "vendor in a subgraph": (lambda model: wrap_in_subgraph(*create_vendor_nodes(model)), "a subgraph in its 'If'"),
    "oversized": (
        lambda model: model.graph.sparse_initializer.extend([create_sparse_tensor(INLINE_TENSOR, 10**9)]),
        "larger than the file",
    ),
}


def write_unsafe_model(source, feature, path):
    """Write `source` with `feature` to `path`. The output depends on the feature, so that no backend can prune it."""
    model = onnx.load(str(source))
    add_feature, _ = UNSAFE_FEATURES[feature]
    nodes = add_feature(model) or []
    last_node = model.graph.node[-1]
    nodes.append(helper.make_node("Add", ["original", "extra"], [last_node.output[0]]))
    last_node.output[0] = "original"
    model.graph.node.extend(nodes)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def _unopened_canary(tmp_path, monkeypatch):
    """Check that a file in the working directory, beside m.onnx, is never opened, and that no other is created."""
    monkeypatch.chdir(tmp_path)
    with create_canary_file(tmp_path / CANARY_NAME, bytes(4)) as was_opened:
        yield
        assert not was_opened()
        assert (tmp_path / CANARY_NAME).read_bytes() == bytes(4)
        assert was_opened()
    assert sorted(path.name for path in tmp_path.iterdir()) == [CANARY_NAME, "m.onnx"]


@pytest.mark.usefixtures("_unopened_canary")
@pytest.mark.parametrize("feature", UNSAFE_FEATURES)
def test_detector_rejects_unsafe_model_without_opening_other_files(spot_model, tmp_path, cpu_backend, feature):
    path = write_unsafe_model(spot_model, feature, tmp_path / "m.onnx")
    with pytest.raises(UserError, match=UNSAFE_FEATURES[feature][1]):
        Detector(path, backend=cpu_backend).warm_up([(64, 64)])


@pytest.mark.usefixtures("_unopened_canary")
@pytest.mark.parametrize("feature", UNSAFE_FEATURES)
@pytest.mark.parametrize("source_format", ONNX_SOURCE_FORMATS)
def test_importer_rejects_unsafe_model_without_opening_other_files(tmp_path, source_format, feature):
    source = write_unsafe_model(write_spot_yolox(tmp_path / "m.onnx", 64), feature, tmp_path / "m.onnx")
    with pytest.raises(UserError, match=UNSAFE_FEATURES[feature][1]):
        convert_model(source, tmp_path / "out.onnx", source_format, CLASSES)


@pytest.mark.usefixtures("_unopened_canary")
@pytest.mark.parametrize(
    "arguments",
    [
        ["detect", "m.onnx", str(SAMPLE_IMAGE_PATH)],
        ["build", "m.onnx", "--camera", "64x64"],
        ["export", "m.onnx", "-o", "o.onnx", "--precision", "fp16"],
        ["bench", "m.onnx"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_verb_rejects_model_with_external_data(spot_model, tmp_path, monkeypatch, capsys, arguments):
    write_unsafe_model(spot_model, "constant", tmp_path / "m.onnx")
    with use_fake_tensorrt(monkeypatch, "8.5.2.2"):
        assert main(arguments) == 1
    assert f"m.onnx {EXTERNAL_DATA_MESSAGE}" in capsys.readouterr().err


def test_model_with_ort_format_signature_is_loaded_as_onnx(spot_model, tmp_path):
    model = onnx.load(str(spot_model))
    model.producer_name = "ORTM"
    onnx.save(model, str(tmp_path / "m.onnx"))
    assert (tmp_path / "m.onnx").read_bytes()[4:8] == b"ORTM"
    assert Detector(tmp_path / "m.onnx", backend="onnxruntime")(create_spot_image()).names == ["red"]


@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (lambda model: model.graph.node.extend([onnx.NodeProto()] * 50_000), "nodes, but the limit is 50,000"),
        (lambda model: model.metadata_props.add(value="x" * 4_000_000), "metadata, but the limit is 4,000,000"),
        (lambda model: model.graph.initializer[0].dims.append(10**12), "a tensor that is larger than the file"),
        (lambda model: model.functions.add(name="Relu"), "local functions"),
        (lambda model: model.graph.node[-1].ClearField("input"), "its 'GatherElements' has no input or output"),
        (
            lambda model: next(node for node in model.graph.node if node.op_type == "Conv").input.pop(0),
            "the weight of its Conv .* has fewer than 3 axes",
        ),
    ],
)
def test_read_rejects_oversized_or_malformed_graph(spot_model, tmp_path, modify_model, message):
    model = onnx.load(str(spot_model))
    modify_model(model)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match=message):
        ModelFile.read(tmp_path / "m.onnx")


@pytest.mark.parametrize("options", [[], ["--from", "yolox"]])
def test_export_rejects_oversized_file_without_reading_it(tmp_path, options):
    with open(tmp_path / "m.onnx", "wb") as file:
        file.truncate(2_000_000_001)
    message = capture_cli_error("export", tmp_path / "m.onnx", "-o", tmp_path / "o.onnx", *options)
    assert "m.onnx is over 2,000 MB" in message
