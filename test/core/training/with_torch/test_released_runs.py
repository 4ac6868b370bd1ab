"""Checkpoints and searches that the released version wrote can be exported, evaluated and resumed."""

import csv
import json
import shutil
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.training.run import train_model
from edgeyolo_ros.cli import main
from fixtures.released import DATASET, DIRECTORY, EXPECTED, assert_recorded_detections, extract_file
from fixtures.runs import read_results

DATA_ARGUMENTS = ("--data", str(DATASET))


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_optimizer_state(path):
    return torch.load(path, weights_only=True)["training"]["learner"]["optimizer"]["state"]


def test_released_best_checkpoint_exports_to_recorded_detections(tmp_path):
    extract_file("best.pt", tmp_path)
    assert main(["export", "best.pt", "-o", "model.onnx"]) == 0
    assert ModelFile.read(Path("model.onnx")).info == ModelFile.read(extract_file("fp32.onnx", tmp_path)).info
    assert_recorded_detections("model.onnx", "fp32")


def test_released_best_checkpoint_evaluates_to_recorded_scores(tmp_path):
    extract_file("best.pt", tmp_path)
    assert main(["eval", "best.pt", *DATA_ARGUMENTS, "--json", "scores.json"]) == 0
    overall = json.loads(Path("scores.json").read_text())["overall"]
    assert overall == pytest.approx(EXPECTED["scores"]["overall"], abs=0.01)


def test_released_last_checkpoint_resumes_and_finishes(tmp_path):
    run_directory = tmp_path / "run"
    run_directory.mkdir()
    checkpoint_path = extract_file("last.pt", run_directory)
    stored_state = load_optimizer_state(checkpoint_path)
    assert main(["train", *DATA_ARGUMENTS, "--out", "run", "--resume"]) == 0

    first_row, last_row = read_results(run_directory)
    expected_first_row, expected_last_row = EXPECTED["results"]
    assert {key: first_row[key] for key in expected_first_row} == expected_first_row
    for key in ("epoch", "step", "stage", "rate", "skipped_steps"):
        assert last_row[key] == expected_last_row[key]
    # The losses depend on the weights and on the random streams. OpenCV versions interpolate slightly differently.
    for key in ("loss", "box", "objectness", "class", "l1"):
        assert float(last_row[key]) == pytest.approx(float(expected_last_row[key]), rel=0.005)

    final_state = load_optimizer_state(checkpoint_path)
    assert final_state.keys() == stored_state.keys()
    for index, stored in stored_state.items():
        assert (stored["step"], final_state[index]["step"]) == (5, 8)
        # In three steps, AdamW's second moment decays by at most 0.999 ** 3.
        assert (final_state[index]["exp_avg_sq"] >= 0.996 * stored["exp_avg_sq"]).all()
    assert ModelFile.read(run_directory / "best.onnx").info.classes == ("red square", "blue circle")


def test_released_last_checkpoint_resumes_with_new_thread_count(tmp_path):
    run_directory = tmp_path / "run"
    run_directory.mkdir()
    extract_file("last.pt", run_directory)
    thread_counts = []

    def create_stop_event():
        thread_counts.append(torch.get_num_threads())
        stop_event = threading.Event()
        stop_event.set()
        return nullcontext(stop_event)

    with pytest.raises(Cancelled):
        train_model(DATASET, run_directory, {"threads": 3}, resume=True, create_stop_event=create_stop_event)
    state = torch.load(run_directory / "last.pt", weights_only=True)["training"]
    assert (thread_counts, state["recipe"]["threads"], state["progress"]["step"]) == ([3], 3, 6)


def test_released_search_continues_with_recorded_proposal(tmp_path):
    extract_file("best.pt", tmp_path)
    search_directory = tmp_path / "search"
    search_directory.mkdir()
    shutil.copy(DIRECTORY / "search.json", search_directory)
    command = "search --out search --model best.pt --trials 8 --resume"
    settings = "epochs=1 batch=16 device=cpu rate=0.0003..0.01 mosaic=0..1"
    assert main([*command.split(), *DATA_ARGUMENTS, *settings.split()]) == 0

    assert [path.name for path in search_directory.glob("trial_*")] == ["trial_008"]
    *stored_trials, new_trial = csv.DictReader((search_directory / "trials.csv").read_text().splitlines())
    *expected_stored_trials, expected_new_trial = EXPECTED["trials"]
    assert stored_trials == expected_stored_trials
    # With 8 objects, one box that crosses an IoU threshold moves AP by about 2 points.
    assert float(new_trial["AP"]) == pytest.approx(float(expected_new_trial["AP"]), abs=5)
    assert {**new_trial, "AP": None} == {**expected_new_trial, "AP": None}
