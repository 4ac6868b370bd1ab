import json
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core import Detector, UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelFile, ModelInfo
from fixtures.mutations import JSON_STRUCTURES, mutate_container, mutate_protobuf
from fixtures.spot_model import RED, create_spot_image, write_spot_yolox, write_with_metadata

METADATA = {
    "format_version": 1,
    "classes": ["a", "b"],
    "default_wh": [64, 32],
    "origin": "",
    "stride": 32,
    "candidates": 2,
    "fit": "stretch",
}
VALID_ROW = [1, 2, 30, 20, 0.9, 1]
PADDING_ROW = [-1] * 6
FRAME = np.zeros((32, 64, 3), np.uint8)


def write_constant_model(
    path, rows=(VALID_ROW, PADDING_ROW), metadata=METADATA, shape=("batch", "height", "width", 3), metadata_text=None
):
    """Write a model file that outputs `rows` for any image."""
    nodes = [
        helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMax", ["floats"], ["maximum"], axes=[1, 2, 3]),
        helper.make_node("Squeeze", ["maximum", "last_axis"], ["squeezed"]),
        helper.make_node("Mul", ["squeezed", "zero"], ["zeros"]),
        helper.make_node("Add", ["zeros", "rows"], ["candidates"]),
    ]
    constants = {"last_axis": np.int64([3]), "zero": np.float32(0), "rows": np.float32([rows])}
    graph = helper.make_graph(
        nodes,
        "constant",
        [helper.make_tensor_value_info("images", TensorProto.UINT8, shape)],
        [helper.make_tensor_value_info("candidates", TensorProto.FLOAT, ("batch", 2, 6))],
        [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    helper.set_model_props(model, {"edgeyolo_ros": metadata_text or json.dumps(metadata)})
    path.write_bytes(model.SerializeToString())
    return path


def test_exported_model_has_expected_versions_and_metadata(spot_model):
    model = onnx.load(str(spot_model))
    assert (model.ir_version, model.opset_import[0].version) == (7, 13)
    assert json.loads(model.metadata_props[0].value) == {
        "format_version": 1,
        "classes": ["blue", "green", "red"],
        "default_wh": [640, 640],
        "origin": "YOLOX from source.onnx",
        "stride": 32,
        "candidates": 2048,
        "fit": "letterbox",
        "nms_kind": "iou",
    }


def test_model_info_defaults_to_iou_without_nms_kind():
    assert ModelInfo.from_json(json.dumps(METADATA)).nms_kind == "iou"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 2}, "format 2, but this version reads 1.*update edgeyolo_ros"),
        ({"nms_kind": "soft"}, "unknown nms_kind 'soft'"),
        ({"classes": []}, "no list of class names"),
        ({"default_wh": [640, 100]}, "not a multiple"),
        ({"stride": 0}, "not a positive"),
        ({"fit": "crop"}, "unknown fit"),
        ({"candidates": 5}, "does not match the metadata"),
        ({"candidates": 100_001}, "100,001 candidates, but the limit is 100,000"),
        ({"classes": ["a"] * 10_001}, "10,001 classes, but the limit is 10,000"),
        ({"classes": ["a" * 501]}, "not text of up to 500 characters"),
        ({"classes": ["a\ud800"]}, "not text"),
        ({"default_wh": [8224, 32]}, "8224x32, where a side must be from 1 to 8192"),
    ],
)
def test_read_rejects_invalid_metadata(spot_model, tmp_path, overrides, message):
    path = write_with_metadata(spot_model, tmp_path / "m.onnx", **overrides)
    with pytest.raises(UserError, match=message):
        ModelFile.read(path)


@pytest.mark.parametrize(
    ("name", "length", "message"),
    [
        ("m.onnx", 1000, "truncated"),
        ("m.onnx", 0, "has an empty graph"),
        ("m.PTH", 9, "is a checkpoint.*edgeyolo export"),
        ("m.engine", 9, "specific to the TensorRT version, GPU and input size.*edgeyolo export"),
    ],
)
def test_read_identifies_truncated_file_and_other_formats(spot_model, tmp_path, name, length, message):
    (tmp_path / name).write_bytes(spot_model.read_bytes()[:length])
    with pytest.raises(UserError, match=message):
        ModelFile.read(tmp_path / name)


def test_read_suggests_export_for_third_party_onnx_file(tmp_path):
    with pytest.raises(UserError, match=r"edgeyolo export .* --from PROJECT"):
        ModelFile.read(write_spot_yolox(tmp_path / "m.onnx"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata_text": "[" * 100_000}, "nested too deeply"),
        ({"metadata_text": "{}"}, "its metadata has no 'format_version'"),
        ({"shape": (257, "height", "width", 3)}, "a batch size of 257, but the limit is 256"),
        ({"shape": (2, 8192, 8192, 3), "metadata": {**METADATA, "default_wh": [8192] * 2}}, "the limit is 1 at"),
        ({"shape": (1, 10**6, 10**6, 3)}, "fixed input size differs from the metadata's"),
        ({"shape": (1, 32, "width", 3)}, "fixed input size differs from the metadata's"),
        ({"shape": (1, 3, 32, 64)}, "does not match the metadata"),
    ],
)
def test_read_rejects_oversized_or_inconsistent_model(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        ModelFile.read(write_constant_model(tmp_path / "m.onnx", **options))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[*VALID_ROW[:5], 2], PADDING_ROW], "outputs class 2 with the score 0.9, but has classes from 0 to 1"),
        ([[*VALID_ROW[:5], -1], PADDING_ROW], "outputs class -1 "),
        ([[*VALID_ROW[:5], np.nan], PADDING_ROW], "outputs class nan "),
        ([[*VALID_ROW[:4], np.inf, 0], PADDING_ROW], "with the score inf"),
        ([VALID_ROW[:5]] * 2, r"outputs \(1, 2, 5\) instead of \(1, 2, 6\)|cannot load"),
    ],
)
def test_detector_rejects_output_that_contradicts_metadata(tmp_path, cpu_backend, rows, message):
    with pytest.raises(UserError, match=message):
        Detector(write_constant_model(tmp_path / "m.onnx", rows), backend=cpu_backend)(FRAME)


@pytest.mark.parametrize("tile", [0, 32])
@pytest.mark.parametrize("row", [[np.nan, 2, 9, 9, 0.95, 0], [1, 2, 9, 9, np.nan, np.nan]])
def test_detector_discards_candidate_with_nan(tmp_path, cpu_backend, row, tile):
    path = write_constant_model(tmp_path / "m.onnx", [row, VALID_ROW])
    detections = Detector(path, backend=cpu_backend, tile=tile)(FRAME)
    assert set(detections.names) == {"b"}
    assert np.isfinite(detections.xyxy).all()


def test_origin_replaces_non_utf8_bytes_of_source_name(tmp_path):
    source = write_spot_yolox(tmp_path / "s.onnx", 64).rename(tmp_path / "caf\udce9.onnx")
    convert_model(source, tmp_path / "m.onnx", "yolox", ("a", "b", "c"))
    assert ModelFile.read(tmp_path / "m.onnx").info.origin == "YOLOX from caf?.onnx"


def assert_valid_detections_or_user_error(path, frame, **settings):
    """Assert that the detections are inside `frame` and serializable, or that a `UserError` names the model file."""
    try:
        detections = Detector(path, threads=1, **settings)(frame)
    except UserError as error:
        message = str(error)
    else:
        assert ((detections.xyxy >= 0) & (detections.xyxy <= frame.shape[1::-1] * 2)).all()
        json.dumps([detections.names, detections.score.tolist()], ensure_ascii=False, allow_nan=False).encode()
        return
    assert path.name in message


@given(st.data())
def test_mutated_metadata_and_output_give_valid_detections_or_user_error(tmp_path, data):
    metadata = METADATA
    if data.draw(st.booleans()):
        metadata = mutate_container(data.draw, {**METADATA, "nms_kind": "iou"}, JSON_STRUCTURES)
    rows = mutate_container(data.draw, [VALID_ROW, VALID_ROW], st.floats(width=32))
    if np.shape(np.array(rows, object)) != (2, 6):
        rows = [VALID_ROW, VALID_ROW]
    path = write_constant_model(tmp_path / "m.onnx", rows, metadata)
    assert_valid_detections_or_user_error(path, FRAME, backend="onnxruntime")


@settings(max_examples=settings().max_examples // 5)
@given(st.data())
def test_mutated_graph_gives_valid_detections_or_user_error(spot_model, tmp_path, cpu_backend, data):
    model = onnx.load(str(spot_model))
    names = ["", "images", "candidates", "pixels", "QuantizeLinear", "TopK", "Pad", "Cast"]
    mutate_protobuf(data.draw, model.graph, names)
    path = tmp_path / "m.onnx"
    path.write_bytes(model.SerializeToString())
    frame = create_spot_image((64, 64), [(1, 1, RED)])
    assert_valid_detections_or_user_error(path, frame, backend=cpu_backend, input_size="64x64")
    # Any other exception fails the test.
    with suppress(UserError):
        convert_model(path, tmp_path / "converted.onnx")
