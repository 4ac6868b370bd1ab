"""Fuzz tests of the importers: any mutated source produces either a model file that runs or a UserError."""

import re
import struct

import numpy as np
import onnx
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeyolo_core import Detector, UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.export.importers.source_model import SourceModel
from edgeyolo_core.model_file.format import set_dimensions
from fixtures import third_party_models
from fixtures.cpu_backends import REFERENCE_BACKEND
from fixtures.darknet import build_mixed_layer_network
from fixtures.mutations import JSON_STRUCTURES, NUMBERS, STRINGS, mutate_container, mutate_protobuf
from fixtures.spot_model import CLASSES, create_spot_image, write_spot_yolox

CFG = build_mixed_layer_network().cfg_text.replace("[dropout]", "[maxpool]\nstride=2\n[upsample]\n[dropout]")
SECTION_NAMES = "net convolutional maxpool local_avgpool upsample reorg3d route shortcut sam dropout yolo region"
KEYS = "filters size stride pad padding groups group_id layers from mask num classes anchors scale_x_y new_coords width"
VALUES = st.lists(st.integers(-6, 6) | NUMBERS | st.floats(), min_size=1, max_size=2).map(
    lambda values: str(values)[1:-1]
)
LINES = (
    st.sampled_from([f"[{name}]" for name in SECTION_NAMES.split()])
    | st.builds("{}={}".format, st.sampled_from(KEYS.split()), VALUES)
    | st.text("[]=#;, \t\r1-é", max_size=5)
)
PADDLE_CONFIG = {
    "Preprocess": [
        {"keep_ratio": False, "target_size": [128, 128], "type": "Resize"},
        {"is_scale": True, "mean": [0, 0, 0], "std": [1, 1, 1], "norm_type": "mean_std", "type": "NormalizeImage"},
    ],
    "label_list": list(CLASSES),
}


def assert_converts_or_raises_user_error(source, source_format, classes=None):
    try:
        convert_model(source, source.with_name("out.onnx"), source_format, classes)
    except UserError:
        return
    with Detector(source.with_name("out.onnx"), backend=REFERENCE_BACKEND, threads=1) as detector:
        assert np.isfinite(detector(create_spot_image((64, 64), [])).xyxy).all()


@given(st.data())
def test_mutated_darknet_model_converts_or_raises_user_error(tmp_path, data):
    lines = CFG.split()
    cfg = tmp_path / "m.cfg"
    weights = tmp_path / "m.weights"
    for index in data.draw(st.lists(st.integers(0, len(lines) - 4), max_size=3)):
        line_with_new_value = VALUES.map(f"{lines[index].partition('=')[0]}={{}}".format)
        lines[index : index + data.draw(st.integers(0, 1))] = data.draw(
            st.lists(line_with_new_value | LINES, max_size=2)
        )
    cfg.write_bytes("\n".join(lines).encode())
    header = data.draw(st.just(struct.pack("<iiiQ", 0, 2, 0, 0)) | st.binary(max_size=20))
    weights.write_bytes(header)
    # The error states the expected size of the weights file. A file of that size reaches the later steps.
    with pytest.raises(UserError) as raised:
        convert_model(cfg, tmp_path / "out.onnx", "darknet")
    size_match = re.search(r"describes ([\d,]+)", str(raised.value))
    if not size_match:
        return
    size = int(size_match[1].replace(",", ""))
    if size < 1e6:
        parameters = np.full(size // 4, 0.05, "<f4")
        parameters[data.draw(st.integers(0, len(parameters) - 1))] = data.draw(st.floats(width=32))
        weights.write_bytes(header + parameters.tobytes()[len(header) :])
        assert_converts_or_raises_user_error(cfg, "darknet", ("a", "b"))


@given(st.lists(st.text(), min_size=1, max_size=4).filter(lambda names: "\0" not in "".join(names)), st.booleans())
def test_parse_class_names_round_trips_python_literals(tmp_path, names, as_dict):
    model = onnx.ModelProto()
    model.metadata_props.add(key="names", value=str(dict(enumerate(names)) if as_dict else names))
    assert SourceModel(tmp_path, model, "", "").parse_class_names() == tuple(names)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    path = tmp_path_factory.mktemp("sources") / "s.onnx"
    return {
        "yolox": write_spot_yolox(path, 64).read_bytes(),
        "yolov7": third_party_models.write_third_party_model(
            path, third_party_models.build_yolov7_p6_and_raw_outputs
        ).read_bytes(),
        "ultralytics": third_party_models.write_third_party_model(
            path, third_party_models.build_ultralytics_outputs, opset=18
        ).read_bytes(),
        "ppyoloe-plus": third_party_models.write_third_party_model(
            path, third_party_models.build_paddle_outputs
        ).read_bytes(),
    }


@settings(max_examples=settings().max_examples // 5)
@given(st.data())
def test_mutated_metadata_or_paddle_config_converts_or_raises_user_error(tmp_path, sources, data):
    source = tmp_path / "s.onnx"
    source_format = data.draw(st.sampled_from(["ultralytics", "ppyoloe"]))
    model = onnx.load_model_from_string(sources.get(source_format, sources["ppyoloe-plus"]))
    if source_format == "ppyoloe":
        (tmp_path / "infer_cfg.yml").write_text(
            yaml.safe_dump(mutate_container(data.draw, PADDLE_CONFIG, JSON_STRUCTURES))
        )
    else:
        set_dimensions(model.graph.input[0], (1, 3, "height", "width"))
        metadata = {"names": dict(enumerate(CLASSES)), "imgsz": [128, 128], "task": "detect"}
        for key, value in mutate_container(data.draw, metadata, JSON_STRUCTURES | STRINGS).items():
            model.metadata_props.add(key=ascii(key).strip("'"), value=ascii(value).strip("'"))
    source.write_bytes(model.SerializeToString())
    assert_converts_or_raises_user_error(source, source_format)


@settings(max_examples=settings().max_examples // 5)
@given(st.data())
def test_mutated_onnx_graph_converts_or_raises_user_error(tmp_path, sources, data):
    source_format = data.draw(st.sampled_from(list(sources)))
    model = onnx.load_model_from_string(sources[source_format])
    names = ["", "image", "images", "c0", "t1", "Constant", "Identity", "TopK", "Div", "Reshape", "NonMaxSuppression"]
    mutate_protobuf(data.draw, data.draw(st.sampled_from([model.graph] * 7 + [model])), names)
    (tmp_path / "s.onnx").write_bytes(model.SerializeToString())
    assert_converts_or_raises_user_error(tmp_path / "s.onnx", source_format, CLASSES)
