import logging
import shutil

import numpy as np
import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends.tensorrt.dla import format_dla_placement
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_core.streams.sinks import write_image
from fixtures.nvidia import ONLY_TENSORRT_8, detect_once, list_cached_files
from fixtures.spot_model import BLUE, BOX, GREEN, RED, create_spot_image


@pytest.fixture(autouse=True)
def _info_logging(caplog):
    caplog.set_level(logging.INFO, "edgeyolo_core")


def write_image_directory(directory, *images):
    for index, image in enumerate(images):
        write_image(directory / f"{index}.png", image)
    return str(directory)


@ONLY_TENSORRT_8
def test_both_dla_cores_load_same_engine_and_log_layer_placement(fake_gpu, spot_model, caplog):
    for dla_core in (1, 0):
        assert detect_once(spot_model, dla_core=dla_core).xyxy[0] == pytest.approx(BOX, abs=0.1)
    assert fake_gpu.list_builds() == ["fp16"]
    assert fake_gpu.trt.loaded_dla_cores == [1, 0]
    assert "Xavier (sm_72), DLA core 1, fp16" in caplog.text
    assert caplog.text.count("The DLA runs all 6 layers of the convolutional subgraph") == 2


@ONLY_TENSORRT_8
def test_dla_log_names_unsupported_and_compiler_rejected_layers(fake_gpu, yolox_nano, caplog, monkeypatch):
    monkeypatch.setenv("FAKE_DLA_DECLINES", "network/Conv_44")
    detect_once(yolox_nano, dla_core=0)
    fallback_names = caplog.text.split("fell back to the GPU: ")[1].split(".\n")[0].split(", ")
    # YOLOX pools with kernel sizes 5, 9 and 13, and the DLA's limit is 8.
    assert [name.split("/")[1].split("_")[0] for name in fallback_names] == ["Conv", "MaxPool", "MaxPool"]


def test_format_dla_placement_reports_expected_fallback_when_log_lists_no_layer():
    assert format_dla_placement({"a": True, "b": False}, ()).endswith("expected to fall back to the GPU: b.")


@ONLY_TENSORRT_8
@pytest.mark.parametrize("dla_core", [-1, 0])
def test_calibration_batches_equal_preprocessed_frames(fake_gpu, spot_model, tmp_path, monkeypatch, dla_core):
    batches_path = tmp_path / "batches.npy"
    monkeypatch.setenv("FAKE_CALIBRATION", str(batches_path))
    images = [create_spot_image((1280, 720), [(40, 22, color)], cell_size=16) for color in (RED, GREEN, BLUE)]
    directory = write_image_directory(tmp_path / "images", *images)
    with Detector(spot_model, calibration_images=directory, dla_core=dla_core) as detector:
        assert detector(images[0]).names == ["red"]
        assert np.array_equal(np.load(batches_path), [detector.preprocess(image)[0] for image in images])
    assert fake_gpu.list_builds() == ["int8"]


@ONLY_TENSORRT_8
def test_calibration_repeats_for_changed_images_but_not_for_moved_directory(
    fake_gpu, spot_model, tmp_path, monkeypatch
):
    batches_path = tmp_path / "batches.npy"
    monkeypatch.setenv("FAKE_CALIBRATION", str(batches_path))
    for color in (RED, BLUE):
        directory = write_image_directory(tmp_path / "images", create_spot_image(spots=[(0, 0, color)]))
        detect_once(spot_model, calibration_images=directory)
        assert tuple(np.load(batches_path)[0, 0, 0, 0]) == color
    detect_once(spot_model, calibration_images=shutil.move(directory, str(tmp_path / "moved")))
    assert fake_gpu.list_builds() == ["int8"] * 2


@ONLY_TENSORRT_8
def test_calibrated_starter_passes_validation(fake_gpu, shared_directory, caplog):
    detect_once(STARTER_FILE, calibration_images=shared_directory / "data/tud-campus/img1", input_size="256x192")
    assert "of the top 3200 candidates match (60% required" in caplog.text


@ONLY_TENSORRT_8
def test_inaccurate_calibration_fails_validation(fake_gpu, yolox_nano, shared_directory, cache_directory, tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for file in sorted((shared_directory / "data/tud-campus/img1").iterdir())[:2]:
        shutil.copy(file, directory)
    expected_message = r"int8 engine failed validation.*confident candidates, \d+ are missing.*fp16.*Or calibrate"
    with pytest.raises(UserError, match=expected_message):
        detect_once(yolox_nano, calibration_images=str(directory))
    assert list(cache_directory.rglob("*.engine")) == []


@ONLY_TENSORRT_8
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dla_core": 2}, "dla_core is 2, but this machine has only core 0 or 1"),
        ({"dla_core": 0, "precision": "fp32"}, "the DLA runs only fp16 and int8"),
        ({"dla_core": 0, "backend": "onnxruntime"}, "dla_core is set, which needs TensorRT"),
        ({"precision": "int8"}, "set calibration_images to a directory.*Or run `edgeyolo export"),
        ({"calibration_images": "empty"}, "empty contains no images"),
        ({"calibration_images": "absent"}, "'absent', but must be a directory"),
        ({"calibration_images": "corrupt"}, r"corrupt/1\.png"),
    ],
)
def test_detector_rejects_invalid_dla_or_calibration_setting_before_build(
    fake_gpu, cache_directory, tmp_path, monkeypatch, settings, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_image_directory(tmp_path / "corrupt", create_spot_image())
    (tmp_path / "corrupt/1.png").write_text("not an image")
    with pytest.raises(UserError, match=message):
        detect_once(STARTER_FILE, **settings)
    assert fake_gpu.list_builds() == []
    assert list_cached_files(cache_directory) == []


@pytest.mark.parametrize("fake_gpu", ["11.4.0"], indirect=True)
def test_detector_rejects_dla_and_calibration_on_discrete_gpu_with_tensorrt_11(fake_gpu, spot_model, tmp_path):
    with pytest.raises(UserError, match=r"has no DLA that TensorRT can use\. Set it to -1"):
        Detector(spot_model, dla_core=0)
    with pytest.raises(UserError, match=r"has no calibrator.*--precision int8 --data"):
        Detector(spot_model, calibration_images=write_image_directory(tmp_path / "images", create_spot_image()))
