"""Training for tiles, from the recipe to the model file."""

import logging
import re

import pytest

pytest.importorskip("torch")

from edgeyolo_core import Detector, UserError
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.models.checkpoints.native import load_checkpoint
from edgeyolo_core.training.run import train_model
from edgeyolo_core.training.validation import detect_objects
from edgeyolo_ros.cli import main
from fixtures.datasets import write_files, write_shapes_dataset
from fixtures.runs import read_results, train_one_step

RECIPE = {"batch": 4, "epochs": 1, "device": "cpu", "mixed_precision": False}


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), train=2, val=1, side=160)


@pytest.fixture(scope="module")
def run_directory(dataset_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    # Batch norm statistics from two images would saturate the scores, and make their order arbitrary.
    train_one_step(dataset_path, directory, {**RECIPE, "tile": 96, "frozen_statistics": 1, "rate": 1e-5})
    train_model(dataset_path, directory, {}, resume=True)
    return directory


def test_epoch_has_one_sample_for_each_tile_and_full_frame(run_directory):
    # 160 pixels take 2x2 tiles of 96, so two images are 10 samples, in batches of 4.
    assert [row["step"] for row in read_results(run_directory)] == ["3"]


def test_validation_matches_detector_with_recorded_tile(dataset_path, run_directory):
    split = read_dataset(dataset_path).splits["val"]
    network = load_checkpoint(run_directory / "best.pt").network
    image = read_split_image(split, 0)
    settings = {"score_threshold": 0, "max_detections": 5}
    with Detector(run_directory / "best.onnx", backend="onnxruntime", **settings) as detector:
        expected = detector(image)
    info = detector.model.info
    assert (info.tile, info.default_wh) == (96, (96, 96))
    actual = detect_objects(network, info, split, [0], PostprocessSettings(**settings))[0]
    assert expected.score.min() > 1e-7
    assert actual.score == pytest.approx(expected.score, rel=1e-2)
    assert actual.xyxy == pytest.approx(expected.xyxy, abs=0.1)


@pytest.mark.parametrize(("overrides", "expected_tile"), [({}, 96), ({"tile": 0, "size": "32x32", "epochs": 2}, 0)])
def test_fine_tuning_inherits_tile_and_suggests_it_if_disabled(
    dataset_path, run_directory, tmp_path, caplog, overrides, expected_tile
):
    with caplog.at_level(logging.WARNING):
        train_one_step(dataset_path, tmp_path, {**RECIPE, "model": str(run_directory / "best.pt"), **overrides})
    assert load_checkpoint(tmp_path / "last.pt").tile == expected_tile
    assert ("Set tile=32" in caplog.text) == (not expected_tile)


@pytest.mark.parametrize(("setting", "is_expected"), [("tile=0", True), ("tile=64", False)])
def test_dataset_verb_suggests_tile(dataset_path, tmp_path, capsys, setting, is_expected):
    assert main(["dataset", str(dataset_path), "size=32x32", setting, "--preview", str(tmp_path / "p.jpg")]) == 0
    assert ("Set tile=32" in capsys.readouterr().out) == is_expected


@pytest.mark.parametrize(("setting", "expected_bin"), [("tile=0", "8 to 32 px"), ("tile=64", "96 px and more")])
def test_dataset_verb_counts_object_sizes_at_scale_of_tile(tmp_path, capsys, setting, expected_bin):
    write_files(tmp_path, {"classes.txt": "a", "1.png": (640, 640), "1.txt": "0 0.5 0.5 0.2 0.2"})
    assert main(["dataset", str(tmp_path), "size=64x64", setting]) == 0
    assert re.search(f"{expected_bin} +1", capsys.readouterr().out)


def test_val_image_with_too_many_tiles_is_rejected_before_training(tmp_path):
    labels = {f"{split}/1.txt": "0 0.5 0.5 0.2 0.2" for split in ("train", "val")}
    images = {"train/1.png": (64, 64), "val/1.png": (640, 640)}
    path = write_files(tmp_path / "data", {"classes.txt": "a", **labels, **images})
    with pytest.raises(UserError, match="splits a frame of 640x640 into"):
        train_model(path, tmp_path / "run", {**RECIPE, "tile": 32})
    assert not (tmp_path / "run").exists()
