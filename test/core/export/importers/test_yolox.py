import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.export.importers import wrapping
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.graph_builder import GraphBuilder
from fixtures.candidates import sort_candidates
from fixtures.cpu_backends import REFERENCE_BACKEND
from fixtures.spot_model import CLASSES, RED, create_spot_image, write_spot_yolox


def test_imported_yolox_batched_inference_matches_unbatched(yolox_nano, shared_directory, cpu_backend):
    paths = sorted((shared_directory / "data/coco/val").iterdir())[:2]
    images = np.stack([cv2.resize(cv2.imread(str(path)), (416, 320)) for path in paths])
    detector = Detector(yolox_nano, backend=cpu_backend)
    assert (detector.model.fixed_batch, detector.model.fixed_wh) == (None, None)
    batched = detector.backend.infer(images)
    unbatched = np.concatenate([detector.backend.infer(image[None]) for image in images])
    batched, unbatched = sort_candidates(batched), sort_candidates(unbatched)
    assert not np.allclose(unbatched[0, :10], unbatched[1, :10], atol=1)
    assert batched[:, :50] == pytest.approx(unbatched[:, :50], abs=0.01)


@pytest.mark.parametrize(
    ("export_options", "fixed_wh"),
    [
        ({}, None),
        ({"batch": 3}, None),
        ({"explicit_reshapes": True}, None),
        ({"opset": 13}, None),
        ({"decoded": True}, None),
        ({"fixed_size": True}, (128, 128)),
    ],
)
def test_import_yolox_predicts_same_box_for_each_export_variant(tmp_path, export_options, fixed_wh):
    convert_model(write_spot_yolox(tmp_path / "s.onnx", 128, **export_options), tmp_path / "m.onnx", "yolox", CLASSES)
    detector = Detector(tmp_path / "m.onnx", backend=REFERENCE_BACKEND)
    assert (detector.model.fixed_batch, detector.model.fixed_wh) == (None, fixed_wh)
    assert detector(create_spot_image((128, 96), [(8, 5, RED)])).xyxy.tolist() == [
        pytest.approx([14, 19, 114, 69], abs=0.01)
    ]


def test_import_yolox_keeps_fixed_batch_if_dynamic_batch_fails_verification(tmp_path, monkeypatch):
    monkeypatch.setattr(wrapping, "make_shapes_dynamic", lambda network, *_: network)
    convert_model(write_spot_yolox(tmp_path / "s.onnx", 128), tmp_path / "m.onnx", "yolox", CLASSES)
    assert ModelFile.read(tmp_path / "m.onnx").fixed_batch == 1


def test_import_yolox_keeps_fixed_size_if_rewritten_reshape_mixes_up_cells(tmp_path, caplog):
    model = onnx.load(str(write_spot_yolox(tmp_path / "s.onnx", 256)))
    # An identity that flattens column by column. In a square input, nothing shows that its width precedes its height.
    op = GraphBuilder("columns/")
    columns = op("Reshape", op("Transpose", "input", perm=[0, 1, 3, 2]), [1, 3, 256 * 256])
    op("Transpose", op("Reshape", columns, [1, 3, 256, 256]), perm=[0, 1, 3, 2], output="images")
    model.graph.input[0].name = "input"
    model.graph.initializer.extend(op.constants)
    for node in reversed(op.nodes):
        model.graph.node.insert(0, node)
    onnx.save(model, str(tmp_path / "s.onnx"))
    with caplog.at_level("INFO"):
        convert_model(tmp_path / "s.onnx", tmp_path / "m.onnx", "yolox", CLASSES)
    assert ModelFile.read(tmp_path / "m.onnx").fixed_wh == (256, 256)
    assert "stays fixed at 256x256, since its outputs are wrong at another size" in caplog.text


def test_import_yolox_runs_without_torch(tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; from edgeyolo_core.export.convert import convert_model\n"
        "convert_model(*sys.argv[1:], 'yolox', ('a', 'b', 'c'))"
    )
    source = write_spot_yolox(tmp_path / "s.onnx", 64)
    subprocess.run([sys.executable, "-c", program, source, tmp_path / "m.onnx"], check=True)
    assert ModelFile.read(tmp_path / "m.onnx").info.classes == ("a", "b", "c")


def skip_output_transpose(model):
    model.graph.node[-1].attribute[0].ints[:] = [0, 1, 2]


def remove_sigmoids(model):
    for node in model.graph.node:
        if node.op_type == "Sigmoid":
            node.op_type = "Identity"


def convert_output_sizes_to_pixels(model):
    for tensor in model.graph.initializer:
        if list(tensor.dims) == [4] and onnx.numpy_helper.to_array(tensor)[0] == 0:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32([5, 5, 100, 50]), tensor.name))


def add_second_output(model):
    model.graph.output.append(onnx.helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, None))


@pytest.mark.parametrize(
    ("edit_model", "message"),
    [
        (skip_output_transpose, r"outputs \(1, 8, 84\) at 64x64, but YOLOX outputs \(1, 84, "),
        (remove_sigmoids, "another encoding of boxes or scores"),
        (convert_output_sizes_to_pixels, "another encoding of boxes or scores"),
        (add_second_output, "does not have YOLOX's layout"),
    ],
)
def test_import_yolox_rejects_other_output_layout(tmp_path, edit_model, message):
    model = onnx.load(str(write_spot_yolox(tmp_path / "s.onnx", 64)))
    edit_model(model)
    onnx.save(model, str(tmp_path / "s.onnx"))
    with pytest.raises(UserError, match=message):
        convert_model(tmp_path / "s.onnx", tmp_path / "m.onnx", "yolox", CLASSES)


def test_import_yolox_rejects_size_override_for_fixed_size_source(tmp_path):
    with pytest.raises(UserError, match="runs only at 64x64"):
        convert_model(
            write_spot_yolox(tmp_path / "s.onnx", 64, fixed_size=True), tmp_path / "m.onnx", "yolox", CLASSES, (96, 96)
        )


def test_convert_recognizes_weights_that_expect_normalized_rgb(shared_directory, yolox_nano, tmp_path):
    model = onnx.load(shared_directory / "data/models/yolox_nano/yolox_nano.onnx")
    graph = model.graph
    # These nodes undo ImageNet's normalization, so the graph expects what YOLOX's first release did.
    constants = {"std": [58.395, 57.12, 57.375], "mean": [123.675, 116.28, 103.53]}
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(values).reshape(1, 3, 1, 1), name) for name, values in constants.items()
    )
    graph.initializer.append(onnx.numpy_helper.from_array(np.int64([2, 1, 0]), "channel_order"))
    nodes = [
        onnx.helper.make_node("Mul", ["normalized", "std"], ["scaled"]),
        onnx.helper.make_node("Add", ["scaled", "mean"], ["rgb"]),
        onnx.helper.make_node("Gather", ["rgb", "channel_order"], [graph.input[0].name], axis=1),
    ]
    for node in reversed(nodes):
        graph.node.insert(0, node)
    graph.input[0].name = "normalized"
    onnx.save(model, tmp_path / "legacy.onnx")

    convert_model(tmp_path / "legacy.onnx", tmp_path / "m.onnx", "yolox")
    image = cv2.imread(str(min((shared_directory / "data/tud-campus/img1").iterdir())))
    actual, expected = (Detector(path, backend=REFERENCE_BACKEND)(image) for path in (tmp_path / "m.onnx", yolox_nano))
    assert len(expected) > 3
    assert actual.xyxy == pytest.approx(expected.xyxy, abs=0.1)
