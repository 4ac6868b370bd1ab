"""Training on several datasets, with a class map, and on the holdout of an earlier version."""

import json
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_core.training import run
from edgeyolo_core.training.search import parse_search_ranges, run_search
from edgeyolo_ros.cli import main
from edgeyolo_ros.verbs import search
from fixtures.datasets import write_shapes_dataset
from fixtures.runs import SMALL_RECIPE

RECIPE = {**SMALL_RECIPE, "epochs": 1, "evaluations": 1}


@pytest.fixture(autouse=True)
def _frame_dataset(tmp_path, monkeypatch, caplog):
    """Write `frames`, with 0.png to 19.png and no val split."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO")
    write_shapes_dataset(tmp_path / "frames", train=20, val=0, side=64)


def start_run(data, overrides, **options):
    stop_event = threading.Event()
    stop_event.set()
    with pytest.raises(Cancelled):
        run.train_model(data, Path("run"), overrides, create_stop_event=lambda: nullcontext(stop_event), **options)


def get_evaluated_image_ids(*options):
    assert main(["eval", "run/best.onnx", "--data", "frames", "--results", "r.json", "--score", "0", *options]) == 0
    return {result["image_id"] for result in json.loads(Path("r.json").read_text())}


def test_class_map_and_holdout_of_merged_datasets_hold_through_resume_and_eval(caplog, capsys):
    write_shapes_dataset(Path("other"), train=2, val=1, side=32)
    write_image(Path("background/wall.png"), np.zeros((64, 64, 3), np.uint8))
    class_map = ("blue circle=shape", "red square=shape")
    start_run([Path("other"), Path("frames"), Path("background")], {**RECIPE, "class_map": class_map})
    command = ["train", "--data", "other", "--data", "frames", "--data", "background", "--out", "run", "--resume"]
    assert main([*command, "--class-map", "red square=box"]) == 1
    assert "class_map is ('red square=box',), but the run" in capsys.readouterr().err
    caplog.clear()
    assert main(command) == 0
    assert "19 training images, 4 validation images; classes: shape." in caplog.text
    assert ModelFile.read(Path("run/best.onnx")).info.classes == ("shape",)
    # Image ids are 1-based in alphabetical order, in which 17.png to 19.png follow 0, 1 and 10 to 16.
    assert get_evaluated_image_ids("--class-map", class_map[1], "--class-map", class_map[0]) == {10, 11, 12}


def test_run_with_name_hash_holdout_keeps_it_through_resume_and_eval(caplog):
    start_run(Path("frames"), RECIPE, holdout_version=1)
    caplog.clear()
    assert main(["train", "--data", "frames", "--out", "run", "--resume"]) == 0
    # Commit 9c403ea holds out these images, and writes this origin.
    assert "16 training images" in caplog.text
    assert ModelFile.read(Path("run/best.onnx")).info.origin == "edgeyolo_nano trained on frames (data 08c9bb79481b)"
    assert get_evaluated_image_ids() == {1, 11, 17, 19}


@pytest.mark.parametrize("holdout_version", [1, 2])
def test_resumed_search_keeps_its_holdout_version(monkeypatch, holdout_version):
    fingerprint = read_dataset(Path("frames")).ensure_validation_split(holdout_version).compute_fingerprint()
    run_search(Path("out"), {}, parse_search_ranges(["mosaic=0..1"])[0], 1, lambda *_: 1.0, fingerprint)
    versions = []

    def record_version(*_, holdout_version, **__):
        versions.append(holdout_version)
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "run_training", record_version)
    assert main(["search", "--data", "frames", "--out", "out", "--resume", "mosaic=0..1"]) == 130
    assert versions == [holdout_version]
