"""Training after SIGKILL or a full disk, and with class names that could corrupt a CSV file or a plot."""

import csv

import pytest

pytest.importorskip("torch")

from tensorboardX import record_writer

from edgeyolo_core import UserError
from edgeyolo_core.models.checkpoints.native import load_checkpoint
from edgeyolo_core.training import run
from edgeyolo_core.training.recipe import read_recipe_overrides
from edgeyolo_core.training.run import train_model
from fixtures.class_names import EDGE_CASE_NAMES
from fixtures.datasets import create_coco_content, write_files, write_shapes_dataset
from fixtures.interruptions import kill_at_audit_event, limit_file_size, list_file_names
from fixtures.runs import SMALL_RECIPE, assert_runs_equal, read_results, train_one_step
from fixtures.tensorboard_events import read_scalars

ONE_EPOCH_RECIPE = {**SMALL_RECIPE, "epochs": 1}


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), train=8, val=2)


@pytest.fixture(autouse=True)
def _export_disabled(monkeypatch):
    monkeypatch.setattr(run, "convert_model", lambda *_: None)


def test_resume_restores_logs_after_kill_between_checkpoint_and_logging(dataset_path, tmp_path):
    assignments = [f"{key}={value}" for key, value in ONE_EPOCH_RECIPE.items()]
    kill_at_audit_event("os.rename", "results.csv", "train", "--data", dataset_path, "--out", tmp_path, *assignments)
    assert read_results(tmp_path) == []
    for _ in range(2):
        train_model(dataset_path, tmp_path, {}, resume=True)
    assert [row["step"] for row in read_results(tmp_path)] == ["2"]
    assert [step for step, tag, _ in read_scalars(tmp_path / "events") if tag == "val/AP"] == [2]
    expected = ["best.pt", "events", "last.pt", "plots.png", "predictions.jpg", "recipe.yaml", "results.csv"]
    assert list_file_names(tmp_path) == expected


def test_run_reports_full_disk_and_resumes_exactly(dataset_path, tmp_path):
    train_model(dataset_path, tmp_path / "uninterrupted", ONE_EPOCH_RECIPE)
    run_directory = tmp_path / "run"
    with pytest.raises(UserError, match=r"last\.pt: File too large.*elsewhere\.$"), limit_file_size(10**6):
        train_model(dataset_path, run_directory, ONE_EPOCH_RECIPE)
    train_one_step(dataset_path, run_directory, ONE_EPOCH_RECIPE)
    original_bytes = (run_directory / "last.pt").read_bytes()
    with pytest.raises(UserError, match=r"best\.pt: File too large.*continue with --resume"), limit_file_size(10**6):
        train_model(dataset_path, run_directory, {}, resume=True)
    assert (run_directory / "last.pt").read_bytes() == original_bytes
    train_model(dataset_path, run_directory, {}, resume=True)
    assert_runs_equal(run_directory, tmp_path / "uninterrupted")


@pytest.mark.parametrize("resume", [False, True])
def test_train_model_fails_and_closes_event_file_on_full_disk(dataset_path, tmp_path, monkeypatch, resume):
    if resume:
        train_model(dataset_path, tmp_path, ONE_EPOCH_RECIPE)
    with open("/dev/full", "wb") as event_file:
        monkeypatch.setattr(record_writer, "open_file", lambda _: event_file)
        with pytest.raises(UserError, match=r"events: No space left on device.*continue with --resume"):
            train_model(dataset_path, tmp_path, ONE_EPOCH_RECIPE, resume)
        assert event_file.closed


@pytest.mark.filterwarnings("error:Glyph")
def test_resume_preserves_edge_case_class_names_and_results_csv_omits_them(tmp_path):
    categories = list(enumerate(EDGE_CASE_NAMES, 1))
    names = [f"{number}.jpg" for number in range(8)]
    labels = [{"image_id": number, "category_id": number, "bbox": [9, 9, 50, 50]} for number in range(1, 9)]
    content = create_coco_content(labels, categories, names)
    dataset_path = write_files(tmp_path / "dataset", {"all.json": content, **dict.fromkeys(names, (100, 100))})
    run_directory = tmp_path / "run"
    train_one_step(dataset_path, run_directory, {**ONE_EPOCH_RECIPE, "classes": EDGE_CASE_NAMES})
    train_model(dataset_path, run_directory, read_recipe_overrides(run_directory / "recipe.yaml"), resume=True)
    assert load_checkpoint(run_directory / "best.pt").classes == EDGE_CASE_NAMES
    header, *rows = csv.reader((run_directory / "results.csv").read_text().splitlines())
    assert all(name.isidentifier() and name.isascii() for name in header)
    assert min(float(value) for row in rows for value in row) >= 0
