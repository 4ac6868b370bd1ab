import numpy as np
import onnx
import pytest

from edgeyolo_core import BadFrame, Detector, UserError
from edgeyolo_core.export.convert import convert_model
from fixtures.candidates import sort_candidates
from fixtures.spot_model import BLUE, CLASSES, GREEN, RED, create_spot_image, write_spot_yolox, write_with_metadata


def test_detector_returns_source_pixels_as_resolution_changes(spot_model, cpu_backend):
    # The model outputs center (320, 180) and size 100x50 in input pixels. The cases exceed the backend's number of
    # static shapes, and then return to the first.
    cases = [
        ((1280, 720), 16, [540, 310, 740, 410], (640, 384)),
        ((640, 480), 8, [270, 155, 370, 205], (640, 480)),
        ((1920, 1920), 24, [810, 465, 1110, 615], (640, 640)),
        ((480, 640), 8, [270, 155, 370, 205], (480, 640)),
        ((1280, 720), 16, [540, 310, 740, 410], (640, 384)),
    ]
    with Detector(spot_model, backend=cpu_backend) as detector:
        for size_wh, cell_size, expected_box, expected_input_wh in cases:
            detections = detector(create_spot_image(size_wh, cell_size=cell_size))
            assert (detections.names, detector.backend.input_wh) == (["red"], expected_input_wh)
            assert detections.image_wh == size_wh
            assert detections.xyxy[0] == pytest.approx(expected_box, abs=0.01)


def test_detector_supports_input_with_fewer_cells_than_candidates(spot_model, cpu_backend):
    detector = Detector(spot_model, backend=cpu_backend, input_size="64x32")
    records = detector(create_spot_image((64, 32), [(3, 1, BLUE)])).to_records()
    assert records == [{"class": "blue", "score": pytest.approx(0.982, abs=1e-3), "xyxy": [0, 0, 64, 32]}]


def test_backend_output_is_not_overwritten_by_next_inference(spot_model, cpu_backend):
    backend = Detector(spot_model, backend=cpu_backend).backend
    first_output = backend.infer(create_spot_image((64, 64), [(1, 1, RED)])[None])
    backend.infer(create_spot_image((64, 64), [])[None])
    assert first_output[0, :, 4].max() > 0.9


def test_cpu_backend_outputs_all_cells_without_top_k(spot_model, cpu_backend):
    candidates = Detector(spot_model, backend=cpu_backend).backend.infer(
        create_spot_image((64, 64), [(3, 1, RED)])[None]
    )
    assert candidates.shape == (1, 8 * 8 + 4 * 4 + 2 * 2, 6)
    assert candidates[0, :, 4].argmax() == 1 * 8 + 3


def test_detector_reads_input_size_and_classes_from_model_file(fixed_size_model, cpu_backend):
    detector = Detector(fixed_size_model, backend=cpu_backend)
    detections = detector(create_spot_image((832, 468), [(20, 10, BLUE)], cell_size=16))
    assert (detector.classes, detector.backend.input_wh, detections.names) == (CLASSES, (416, 416), ["blue"])
    assert detections.xyxy[0] == pytest.approx([220, 118, 420, 218], abs=0.01)


def test_detector_rejects_other_input_size_for_fixed_size_model(fixed_size_model):
    with pytest.raises(UserError, match=r"640x640, but .* is fixed at 416x416"):
        Detector(fixed_size_model, input_size="640x640")


def test_backend_splits_input_for_fixed_batch_model(tmp_path, cpu_backend):
    convert_model(write_spot_yolox(tmp_path / "s.onnx", 64), tmp_path / "m.onnx", "yolox", CLASSES)
    model = onnx.load(str(tmp_path / "m.onnx"))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(model, str(tmp_path / "m.onnx"))
    images = np.stack([create_spot_image((64, 64), [(column, 0, RED)]) for column in range(3)])
    candidates = Detector(tmp_path / "m.onnx", backend=cpu_backend).backend.infer(images)
    assert sort_candidates(candidates)[:, 0, 0] == pytest.approx([-50, -42, -34], abs=0.01)


@pytest.mark.parametrize(
    ("model_nms_kind", "settings", "expected_count"),
    [("iou", {}, 1), ("none", {}, 2), ("none", {"nms_kind": "iou"}, 1), ("none", {"agnostic_nms": True}, 1)],
)
def test_detector_uses_model_nms_kind_unless_overridden(spot_model, tmp_path, model_nms_kind, settings, expected_count):
    path = write_with_metadata(spot_model, tmp_path / "m.onnx", nms_kind=model_nms_kind)
    image = create_spot_image(spots=[(40, 22, RED), (41, 22, RED)])
    assert len(Detector(path, backend="onnxruntime", **settings)(image)) == expected_count


def test_detector_stretches_image_if_model_fit_is_stretch(spot_model, tmp_path):
    path = write_with_metadata(spot_model, tmp_path / "m.onnx", fit="stretch")
    wide_image = np.repeat(create_spot_image((640, 640)), 2, axis=1)
    detections = Detector(path, backend="onnxruntime")(wide_image)
    assert detections.xyxy.tolist() == [pytest.approx([540, 155, 740, 205], abs=0.01)]


@pytest.mark.parametrize(
    "change_layout", [lambda image: image[..., ::-1], np.asfortranarray, lambda image: image[::-1][::-1]]
)
def test_detector_accepts_any_memory_layout(spot_model, change_layout):
    image = change_layout(create_spot_image(spots=[(40, 22, GREEN)]))
    assert Detector(spot_model, backend="onnxruntime")(image).names == ["green"]


@pytest.mark.parametrize(
    "image", [None, np.zeros((8, 8), np.uint8), np.zeros((8, 8, 3)), np.zeros((0, 8, 3), np.uint8)]
)
def test_detector_rejects_input_that_is_not_bgr_image(spot_model, image):
    with pytest.raises(BadFrame, match="The image is"):
        Detector(spot_model, backend="onnxruntime")(image)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"score_treshold": 0.5}, "Did you mean 'score_threshold'"),
        ({"conf": 0.5}, "no setting 'conf'. Did you mean 'score_threshold'"),
        ({"confidence": 0.5}, "Did you mean 'score_threshold'"),
        ({"iou": 0.5}, "Did you mean 'nms_iou'"),
        ({"imgsz": 640}, "Did you mean 'input_size'"),
        ({"max_det": 10}, "Did you mean 'max_detections'"),
        ({"half": True}, "Did you mean 'precision'"),
        ({"weights": "m.onnx"}, "Did you mean 'model'"),
        ({"classes": ["Red"]}, "'Red', which spot.onnx does not have. Did you mean 'red'"),
        ({"input_size": "640x360"}, "multiples of 32. Try 640x384"),
        ({"precision": "fp16", "backend": "onnxruntime"}, "ONNX Runtime runs spot.onnx in fp32"),
    ],
)
def test_detector_rejects_invalid_setting_with_hint(spot_model, settings, message):
    with pytest.raises(UserError, match=message):
        Detector(spot_model, **settings)


def test_detector_raises_user_error_after_close(spot_model):
    with Detector(spot_model, backend="onnxruntime") as detector:
        pass
    with pytest.raises(UserError, match="closed"):
        detector(create_spot_image())
