"""The YOLOv7, PP-YOLOE and Ultralytics importers, on a synthetic network with known outputs."""

import onnx
import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelFile, set_dimensions
from fixtures import third_party_models
from fixtures.cpu_backends import REFERENCE_BACKEND
from fixtures.memory_limit import capture_cli_error
from fixtures.spot_model import CLASSES, RED, create_spot_image
from fixtures.third_party_models import BYTE_RANGE, IMAGENET, UNIT_RANGE, write_third_party_model

PADDLE_CONFIG = """mode: paddle
Preprocess:
- interp: 2
  keep_ratio: false
  target_size: [128, 128]
  type: Resize
{}
- type: Permute
label_list: [blue, green, red]
"""
ORIGINAL_NORMALIZE_STEP = (
    "- {is_scale: true, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], type: NormalizeImage}"
)
PLUS_NORMALIZE_STEP = "- {mean: [0.0, 0.0, 0.0], norm_type: none, std: [1.0, 1.0, 1.0], type: NormalizeImage}"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "s.onnx"


def import_model(source, source_format, classes=None):
    convert_model(source, source.with_name("m.onnx"), source_format, classes)
    return ModelFile.read(source.with_name("m.onnx"))


def assert_detects_spot(model, backend=REFERENCE_BACKEND):
    with Detector(model.path, backend=backend) as detector:
        detections = detector(create_spot_image((128, 128), [(8, 5, RED)]))
    assert [detections.classes[index] for index in detections.class_id] == ["red"]
    assert detections.xyxy[0] == pytest.approx([14, 19, 114, 69], abs=0.01)
    # The sigmoid of 4. An error of 0.01 in the normalized input would exceed this tolerance.
    assert detections.score[0] == pytest.approx(0.98201, abs=0.0005)


@pytest.mark.parametrize(
    ("source_format", "build_outputs", "options", "stride"),
    [
        ("yolov7", third_party_models.build_yolov7_outputs, {"names": "['blue', 'green', 'red']"}, 32),
        ("yolov7", third_party_models.build_yolov7_p6_and_raw_outputs, {"names": "['blue', 'green', 'red']"}, 64),
        ("yolov7", third_party_models.build_yolov7_single_class_outputs, {"names": "['red']"}, 32),
        (
            "ultralytics",
            third_party_models.build_ultralytics_outputs,
            {"names": "{2: 'red', 0: 'blue', 1: 'green'}", "opset": 22},
            32,
        ),
    ],
)
def test_import_reads_class_names_from_metadata_and_infers_stride(
    source, cpu_backend, source_format, build_outputs, options, stride
):
    model = import_model(write_third_party_model(source, build_outputs, **options), source_format)
    assert (model.info.stride, model.info.fit, model.fixed_batch) == (stride, "letterbox", None)
    assert_detects_spot(model, cpu_backend)


@pytest.mark.parametrize(
    ("build_outputs", "options", "step"),
    [
        (third_party_models.build_paddle_outputs, {"normalization": IMAGENET}, ORIGINAL_NORMALIZE_STEP),
        (third_party_models.build_paddle_outputs_without_nms, {"normalization": UNIT_RANGE}, PLUS_NORMALIZE_STEP),
        (third_party_models.build_paddle_outputs_without_postprocessing, {"fused": True}, ""),
        (
            third_party_models.build_paddle_outputs,
            {"normalization": BYTE_RANGE},
            PLUS_NORMALIZE_STEP.replace("{", "{is_scale: false, "),
        ),
    ],
)
def test_import_ppyoloe_applies_normalization_from_config(source, cpu_backend, build_outputs, options, step):
    source.with_name("infer_cfg.yml").write_text(PADDLE_CONFIG.format(step))
    model = import_model(write_third_party_model(source, build_outputs, opset=11, **options), "ppyoloe")
    assert (model.info.fit, model.fixed_batch) == ("stretch", None)
    assert_detects_spot(model, cpu_backend)


@pytest.mark.parametrize(
    ("source_format", "options"),
    [("ppyoloe-original", {"normalization": IMAGENET}), ("ppyoloe-plus", {}), ("ppyoloe-original", {"fused": True})],
)
def test_import_ppyoloe_applies_edition_normalization_without_config(source, source_format, options):
    assert_detects_spot(
        import_model(
            write_third_party_model(source, third_party_models.build_paddle_outputs, **options), source_format, CLASSES
        )
    )


@pytest.mark.parametrize(
    ("source_format", "fused", "config_text", "message"),
    [
        ("ppyoloe", False, None, "pass --from ppyoloe-original or --from ppyoloe-plus"),
        ("ppyoloe-plus", False, PADDLE_CONFIG.format(ORIGINAL_NORMALIZE_STEP), "differs from that of ppyoloe-plus"),
        ("ppyoloe", True, PADDLE_CONFIG.format(PLUS_NORMALIZE_STEP), "would normalize it again"),
        (
            "ppyoloe",
            False,
            PADDLE_CONFIG.format(PLUS_NORMALIZE_STEP).replace("128", "640"),
            "target_size .* differs from the input size",
        ),
        ("ppyoloe", False, PADDLE_CONFIG.format(PLUS_NORMALIZE_STEP).replace("false", "True"), "requires keep_ratio"),
        ("ppyoloe", False, PADDLE_CONFIG.format("- {type: Pad}"), "requires Pad"),
        (
            "ppyoloe",
            False,
            PADDLE_CONFIG.format(PLUS_NORMALIZE_STEP).replace("128", "99968"),
            "a side must be from 1 to 8192",
        ),
        ("ppyoloe", False, "mode: paddle", "it has no 'Preprocess'"),
    ],
)
def test_import_ppyoloe_rejects_unknown_or_conflicting_preprocessing(
    source, source_format, fused, config_text, message
):
    if config_text:
        source.with_name("infer_cfg.yml").write_text(config_text)
    with pytest.raises(UserError, match=message):
        import_model(
            write_third_party_model(source, third_party_models.build_paddle_outputs, fused=fused),
            source_format,
            CLASSES,
        )


@pytest.mark.parametrize(
    ("source_format", "build_outputs", "metadata", "message"),
    [
        (
            "yolov7",
            third_party_models.build_yolov7_raw_outputs,
            {},
            "not the anchors.* export.py --weights MODEL.pt --grid",
        ),
        ("yolov7", third_party_models.build_nms_outputs, {}, "has an embedded NMS.* without --end2end"),
        (
            "yolov7",
            third_party_models.build_paddle_outputs_without_postprocessing,
            {},
            "outputs 336 boxes .* usually outputs 1008",
        ),
        ("ultralytics", third_party_models.build_nms_outputs, {}, r"outputs \(\d+, 3\) .* yolo export model="),
        (
            "ultralytics",
            third_party_models.build_ultralytics_outputs,
            {"task": "pose"},
            "the task 'pose'.* yolo export model=",
        ),
        ("ultralytics", third_party_models.build_yolov7_outputs, {}, r"outputs \(1, 1008, 8\) .* use --from yolov7"),
        ("ultralytics", third_party_models.build_ultralytics_normalized_outputs, {}, "another encoding of boxes"),
        ("ultralytics", third_party_models.build_paddle_outputs_without_nms, {}, "one float32 input"),
        (
            "ultralytics",
            third_party_models.build_ultralytics_outputs,
            {"names": "{0: 'a'}"},
            "predicts 3 classes, but 1 names",
        ),
        (
            "ultralytics",
            third_party_models.build_ultralytics_outputs,
            {"names": "list('abc')"},
            "no list of class names.*Pass --classes",
        ),
        (
            "ultralytics",
            third_party_models.build_ultralytics_outputs,
            {"names": str(["a"] * 10_001)},
            "10,001 classes, but the limit is 10,000",
        ),
        (
            "ultralytics",
            third_party_models.build_ultralytics_outputs,
            {"names": "1+" * 500_000 + "1"},
            "no list of class names",
        ),
        ("ppyoloe-plus", third_party_models.build_nms_outputs, {}, "has an embedded NMS.* exclude_nms=True"),
        ("ppyoloe-plus", third_party_models.build_ultralytics_outputs, {}, "another encoding of boxes.* paddle2onnx"),
    ],
)
def test_import_rejects_unsupported_layout_with_export_hint(source, source_format, build_outputs, metadata, message):
    with pytest.raises(UserError, match=message):
        import_model(write_third_party_model(source, build_outputs, **metadata), source_format)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 3, 64_000, 64_000), "the size is 64000x64000, where a side must be from 1 to 8192"),
        ((1, 3, "height", "width"), "the size is 96000x32000"),
        ((10**6, 3, 128, 128), "a batch size of 1,000,000, but the limit is 256"),
    ],
)
def test_import_rejects_oversized_input_before_allocating_it(source, shape, message):
    model = onnx.load(
        str(write_third_party_model(source, third_party_models.build_ultralytics_outputs, imgsz="[32000, 96000]"))
    )
    set_dimensions(model.graph.input[0], shape)
    onnx.save(model, str(source))
    assert message in capture_cli_error("export", source, "--from", "ultralytics", "-o", source.with_name("m.onnx"))


def test_import_rejects_quantized_source_with_export_hint(source):
    model = onnx.load(str(write_third_party_model(source, third_party_models.build_ultralytics_outputs)))
    model.graph.node.append(onnx.helper.make_node("QuantizeLinear", ["image", "c0"], ["quantized"]))
    onnx.save(model, str(source))
    with pytest.raises(UserError, match=r"is in int8, but must be in fp32 or fp16.* yolo export"):
        import_model(source, "ultralytics")
