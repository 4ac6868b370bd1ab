"""An engine is cached only if its output matches the reference backend's."""

import logging
import sys

import cv2
import numpy as np
import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends.output_comparison import (
    TOLERANCES,
    compare_outputs,
    compute_reference_candidates,
    create_validation_images,
)
from edgeyolo_core.backends.tensorrt import backend
from edgeyolo_core.backends.tensorrt.engine_cache import clear_validation_failures
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_ros.cli import main
from fixtures.modified_starter import write_modified_starter
from fixtures.nvidia import ONLY_TENSORRT_8, detect_once


def write_starter_with_reduced_bias(path, name_fragment, reduction):
    """Subtract `reduction` from the bias of each convolution whose name contains `name_fragment`."""

    def select_transforms(_, node_name):
        return (np.copy, lambda bias: bias - reduction) if name_fragment in node_name else ()

    return write_modified_starter(path, select_transforms)


@ONLY_TENSORRT_8
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_validation_metrics_of_correct_engine_are_logged_at_every_start(fake_gpu, caplog, precision):
    caplog.set_level(logging.INFO, "edgeyolo_core")
    for _ in range(2):
        detect_once(STARTER_FILE, precision=precision)
    assert caplog.text.count("passed validation: 400 of the top 400 candidates match") == 2
    assert fake_gpu.list_builds() == [precision]


def test_validation_rejects_swapped_channels_with_metrics_and_hint(fake_gpu, cache_directory, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "swapped channels")
    with pytest.raises(UserError, match=r"failed validation.* \d+ of the top 400 .*90% required.*precision to fp32"):
        detect_once(STARTER_FILE)
    assert list(cache_directory.rglob("*.engine")) == []


@ONLY_TENSORRT_8
@pytest.mark.parametrize("bias_reduction", [10, 60])
def test_validation_rejects_swapped_channels_for_model_without_detections(
    fake_gpu, tmp_path, monkeypatch, bias_reduction
):
    model_path = write_starter_with_reduced_bias(tmp_path / "model.onnx", "classes", bias_reduction)
    with Detector(model_path, backend="onnxruntime", score_threshold=0.001) as reference:
        assert len(reference(cv2.imread(str(SAMPLE_IMAGE_PATH)))) == 0
    with monkeypatch.context() as patch:
        patch.setenv("FAKE_FAULT", "swapped channels")
        with pytest.raises(UserError, match="failed validation"):
            detect_once(model_path)
    clear_validation_failures()
    assert len(detect_once(model_path)) == 0


@ONLY_TENSORRT_8
def test_validation_rejects_fp16_overflow_and_accepts_same_model_in_fp32(fake_gpu, cache_directory, tmp_path):
    # The factors cancel across the ReLU between these convolutions, but the first one's output exceeds 65,504.
    transforms = {0: [lambda values: values * 2**15] * 2, 1: [lambda values: values / 2**15]}
    model_path = write_modified_starter(tmp_path / "model.onnx", lambda index, _: transforms.get(index, ()))
    with pytest.raises(UserError, match=r"fp16 engine failed validation.*Set precision to fp32"):
        detect_once(model_path)
    assert list(cache_directory.rglob("*.engine")) == []
    detect_once(model_path, precision="fp32")
    assert len(list(cache_directory.rglob("*.engine"))) == 1


@ONLY_TENSORRT_8
def test_failed_validation_is_reported_without_rebuild_until_build_verb_runs(fake_gpu, spot_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FAKE_FAULT", "swapped channels")
        with pytest.raises(UserError, match="failed validation"):
            detect_once(spot_model)
    with pytest.raises(UserError, match=r"failed validation.*precision to fp32.*`edgeyolo build` retries"):
        detect_once(spot_model)
    assert fake_gpu.list_builds() == ["fp16"]
    assert main(["build", str(spot_model), "--camera", "640x360"]) == 0
    assert detect_once(spot_model).names == ["red"]
    assert fake_gpu.list_builds() == ["fp16"] * 2


@pytest.mark.parametrize("level", range(3))
def test_validation_detects_one_head_level_with_suppressed_scores(tmp_path, level):
    model_path = write_starter_with_reduced_bias(tmp_path / "model.onnx", f"levels.{level}/predictor/classes", 50)
    images = create_validation_images((416, 256))
    actual = Detector(model_path, backend="onnxruntime").backend.infer(images)
    expected = compute_reference_candidates(ModelFile.read(STARTER_FILE), images)
    result = compare_outputs(actual, expected, TOLERANCES["int8"])
    assert not result.passed
    assert result.worst_band_match_fraction < 0.4


@ONLY_TENSORRT_8
def test_missing_reference_backend_is_reported_before_build(fake_gpu, spot_model, monkeypatch):
    def run_in_this_process(task, function, arguments, stop):
        return function(**arguments)

    monkeypatch.setattr(backend, "run_in_child_process", run_in_this_process)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(UserError, match="pip install onnxruntime"):
        detect_once(spot_model)
    assert fake_gpu.list_builds() == []
