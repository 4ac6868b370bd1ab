"""End-to-end tests of minimal training runs."""

import math
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.datasets import loader
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation.coco_metrics import CocoMetrics
from edgeyolo_core.models.checkpoints.native import load_checkpoint
from edgeyolo_core.training import run, run_evaluator, train_step, trainer
from edgeyolo_core.training.initialization import create_initial_model
from edgeyolo_core.training.recipe import ORIGINAL_DEFAULTS, Recipe, read_recipe_overrides
from edgeyolo_core.training.run import train_model
from edgeyolo_core.training.run_directory import check_no_existing_run
from fixtures.datasets import write_files, write_shapes_dataset
from fixtures.runs import SMALL_RECIPE, assert_runs_equal, read_results, train_one_step
from fixtures.waiting import wait_until

# Blocks after the second epoch, so that the kill happens there at any machine speed.
BLOCKING_PROGRAM = """
import time
from edgeyolo_core.training.run_logger import RunLogger
from edgeyolo_ros.cli import main

log_epoch = RunLogger.log_epoch

def log_epoch_and_block(self, history):
    log_epoch(self, history)
    if len(history) == 2:
        time.sleep(600)

RunLogger.log_epoch = log_epoch_and_block
main()
"""


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), train=12, val=2)


@pytest.fixture(scope="module")
def reference_run(dataset_path, tmp_path_factory):
    """The directory of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("reference")
    train_model(dataset_path, directory, {**SMALL_RECIPE, "accumulate": 2})
    return directory


@pytest.fixture
def _export_disabled(monkeypatch):
    monkeypatch.setattr(run, "convert_model", lambda *_: None)


def create_train_arguments(dataset_path, directory, **overrides):
    assignments = [f"{key}={value}" for key, value in {**SMALL_RECIPE, **overrides}.items()]
    return ["train", "--data", str(dataset_path), "--out", str(directory), *assignments]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_train_model_completes_three_stages_and_writes_outputs(reference_run):
    rows = read_results(reference_run)
    assert [(row["epoch"], row["stage"], float(row["l1"]) > 0, row["AP"] != "") for row in rows] == [
        ("1", "1", False, False),
        ("2", "1", False, True),
        ("3", "2", False, False),
        ("4", "3", True, True),
    ]
    assert {path.name for path in reference_run.iterdir()} == {
        "best.onnx",
        "best.pt",
        "last.pt",
        "recipe.yaml",
        "results.csv",
        "plots.png",
        "predictions.jpg",
        "events",
    }
    assert b"val/AP50" in next((reference_run / "events").iterdir()).read_bytes()


@pytest.mark.usefixtures("_export_disabled")
def test_run_resumes_exactly_after_sigkill(dataset_path, reference_run, tmp_path):
    arguments = create_train_arguments(dataset_path, tmp_path, accumulate=2, workers=1)
    with subprocess.Popen([sys.executable, "-c", BLOCKING_PROGRAM, *arguments]) as process:
        try:
            wait_until(lambda: len(read_results(tmp_path)) == 2, 200)
            with pytest.raises(UserError, match="Another process is training"):
                train_model(dataset_path, tmp_path, {}, resume=True)
            (worker,) = psutil.Process(process.pid).children()
            # Simulates a worker that is blocked on a full pipe.
            worker.suspend()
        finally:
            process.kill()
    wait_until(lambda: has_exited(worker))
    train_model(dataset_path, tmp_path, {"workers": 0}, resume=True)
    assert_runs_equal(tmp_path, reference_run)


@pytest.mark.usefixtures("_export_disabled")
def test_run_resumes_exactly_mid_epoch_without_optional_checkpoint_keys(dataset_path, reference_run, tmp_path):
    train_one_step(dataset_path, tmp_path, {**SMALL_RECIPE, "accumulate": 2})
    content = torch.load(tmp_path / "last.pt", weights_only=True)
    assert content["training"]["progress"]["step"] == 1
    stored_recipe = content["training"]["recipe"]
    explicit_values = {key: stored_recipe[key] for key in (*SMALL_RECIPE, *ORIGINAL_DEFAULTS, "accumulate")}
    content["training"]["recipe"] = {**explicit_values, "score_loss": "bce", "box_loss": "giou"}
    del content["variant"]
    torch.save(content, tmp_path / "last.pt")
    train_model(dataset_path, tmp_path, {"score_loss": "auto"}, resume=True)
    assert_runs_equal(tmp_path, reference_run)


@pytest.mark.usefixtures("_export_disabled")
def test_distillation_changes_training_and_resumes_exactly(dataset_path, reference_run, spot_model, tmp_path):
    overrides = {**SMALL_RECIPE, "accumulate": 2, "teacher": str(spot_model)}
    train_model(dataset_path, tmp_path / "uninterrupted", overrides)
    distilled_rows = read_results(tmp_path / "uninterrupted")
    reference_rows = read_results(reference_run)
    assert float(distilled_rows[0]["teacher"]) > float(reference_rows[0]["teacher"]) == 0
    assert distilled_rows[-1]["box"] != reference_rows[-1]["box"]
    train_one_step(dataset_path, tmp_path / "resumed", overrides)
    train_model(dataset_path, tmp_path / "resumed", {}, resume=True)
    assert_runs_equal(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_run_saves_checkpoint_on_signal_to_process_group(dataset_path, tmp_path, signal_number):
    arguments = create_train_arguments(dataset_path, tmp_path, epochs=10_000, workers=1)
    command = [sys.executable, "-m", "edgeyolo_ros", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: read_results(tmp_path), 200)
            os.killpg(process.pid, signal_number)
            _, stderr = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert f"Saved at step {load_checkpoint(tmp_path / 'last.pt').training['progress']['step']}." in stderr


def test_two_gloo_processes_match_one_process_with_two_micro_batches(dataset_path, reference_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *torchrun, "-m", "edgeyolo_ros", *create_train_arguments(dataset_path, tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # Only rank 0 logs.
    assert result.stderr.count("12 training images") == result.stderr.count("Epoch 4:") == 1
    assert (tmp_path / "best.onnx").exists()
    expected_loss = float(read_results(reference_run)[0]["loss"])
    assert float(read_results(tmp_path)[0]["loss"]) == pytest.approx(expected_loss, rel=0.01)
    key = "levels.0.predictor.box.weight"
    actual = load_checkpoint(tmp_path / "last.pt").network.head.state_dict()[key]
    expected = load_checkpoint(reference_run / "last.pt").network.head.state_dict()[key]
    initial = create_initial_model(Recipe(), ("a", "b")).network.head.state_dict()[key]
    assert (actual - expected).norm() < 0.3 * (expected - initial).norm()


@pytest.mark.usefixtures("_export_disabled")
def test_resumed_run_keeps_best_checkpoint_when_ap_drops(dataset_path, tmp_path, monkeypatch):
    ap_values = iter([50.0, 30.0, 60.0])
    monkeypatch.setattr(
        run_evaluator, "compute_coco_metrics", lambda *_: CocoMetrics({"AP": next(ap_values), "AP50": 0.0}, [])
    )
    train_model(dataset_path, tmp_path, {**SMALL_RECIPE, "epochs": 1})
    original_bytes = (tmp_path / "best.pt").read_bytes()
    train_model(dataset_path, tmp_path, {"epochs": 2}, resume=True)
    assert (tmp_path / "best.pt").read_bytes() == original_bytes
    train_model(dataset_path, tmp_path, {"epochs": 3}, resume=True)
    assert load_checkpoint(tmp_path / "best.pt").ap == 60


@pytest.mark.parametrize("epochs", [2, 20])
def test_persistent_nan_loss_ends_run_and_preserves_finite_checkpoint(dataset_path, tmp_path, monkeypatch, epochs):
    compute_loss_sums = train_step.compute_loss_sums
    factors = iter([1, 1, 1])

    def compute_nan_after_three_steps(predictions, *arguments):
        (prediction,) = predictions
        objectness = prediction.objectness * next(factors, math.nan)
        return compute_loss_sums([prediction._replace(objectness=objectness)], *arguments)

    monkeypatch.setattr(train_step, "compute_loss_sums", compute_nan_after_three_steps)
    with pytest.raises(UserError, match="was not finite"):
        train_model(dataset_path, tmp_path, {**SMALL_RECIPE, "epochs": epochs})
    state = load_checkpoint(tmp_path / "last.pt").training
    assert state["learner"]["updates"] == state["progress"]["step"] == 3
    assert all(tensor.isfinite().all() for tensor in state["learner"]["live"].values())
    assert not (tmp_path / "best.onnx").exists()


@pytest.mark.usefixtures("_export_disabled")
def test_time_budget_overrides_epochs_and_warns_about_short_run(dataset_path, tmp_path, monkeypatch, caplog):
    ticks = iter(range(1000))
    monkeypatch.setattr(trainer, "monotonic", lambda: 6.0 * next(ticks))
    train_model(dataset_path, tmp_path, {**SMALL_RECIPE, "epochs": 1, "minutes": 0.8})
    assert [(row["step"], row["stage"]) for row in read_results(tmp_path)] == [("3", "1"), ("6", "2"), ("8", "3")]
    early_warning, final_warning = (message for message in caplog.messages if "too short" in message)
    assert "projected to be too short: 8 optimizer step(s)" in early_warning
    assert final_warning.startswith(f"Warning: do not rely on {tmp_path}/best.onnx. The run was too short: 8 optimizer")
    # 150 steps of 6 s are 15 minutes, and 18.75 with the margin.
    assert "Set minutes=19 or epochs=50" in final_warning
    assert final_warning == caplog.messages[-1]


def test_run_start_disables_flip_for_directional_classes_and_logs_limits(tmp_path, caplog):
    config = "train: images/train\nval: images/val\nnames: [left, right]"
    dataset_path = write_files(write_shapes_dataset(tmp_path / "dataset"), {"data.yaml": config})
    train_one_step(dataset_path, tmp_path / "run", {**SMALL_RECIPE, "max_detections": 1})
    assert read_recipe_overrides(tmp_path / "run/recipe.yaml")["flip"] == 0
    assert "a val image has 2 objects, but AP counts only max_detections=1" in caplog.text
    assert "projected to be too short: 8 optimizer step(s), or 4.00 epochs" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "resume", "message"),
    [({}, False, "already contains a run. Add --resume"), ({"rate": 0.5}, True, "rate is 0.5, but the run")],
)
def test_train_model_does_not_overwrite_or_alter_existing_run(dataset_path, reference_run, overrides, resume, message):
    original_bytes = (reference_run / "last.pt").read_bytes()
    with pytest.raises(UserError, match=message):
        train_model(dataset_path, reference_run, overrides, resume)
    assert (reference_run / "last.pt").read_bytes() == original_bytes


@pytest.mark.usefixtures("_export_disabled")
@pytest.mark.parametrize("resume", [False, True])
def test_train_model_detects_concurrent_run_that_finished_during_startup(dataset_path, tmp_path, monkeypatch, resume):
    if resume:
        train_model(dataset_path, tmp_path, {**SMALL_RECIPE, "epochs": 1})

    def read_dataset_after_concurrent_run(path, **_):
        monkeypatch.setattr(loader, "read_dataset", read_dataset)
        train_model(dataset_path, tmp_path, {**SMALL_RECIPE, "epochs": 2}, resume)
        return read_dataset(path)

    monkeypatch.setattr(loader, "read_dataset", read_dataset_after_concurrent_run)
    with pytest.raises(UserError, match="while this one was starting"):
        train_model(dataset_path, tmp_path, {**SMALL_RECIPE, "epochs": 1}, resume)
    assert load_checkpoint(tmp_path / "last.pt").training["progress"]["step"] == 6


def test_train_model_rejects_image_directory_as_output(dataset_path):
    with pytest.raises(UserError, match="contains the dataset's images"):
        train_model(dataset_path, dataset_path / "images/train", SMALL_RECIPE)


def test_resume_rejects_different_dataset(reference_run, tmp_path):
    with pytest.raises(UserError, match=r"images, labels or classes of .* differ .* an earlier version misread"):
        train_model(write_shapes_dataset(tmp_path, train=11), reference_run, {}, resume=True)


def test_check_no_existing_run_rejects_directory_with_output_file(tmp_path):
    with pytest.raises(UserError, match=r"contains best\.onnx"):
        check_no_existing_run(write_files(tmp_path, {"best.onnx": "unrelated content"}))


def test_train_model_reports_invalid_label_before_writing_outputs(tmp_path):
    labels = {"labels/val/1.txt": "0 0.5 0.5 0.1 0.1\n2 0.5 0.5 0.1 0.1"}
    dataset_path = write_files(write_shapes_dataset(tmp_path / "dataset"), labels)
    with pytest.raises(UserError, match=r"labels/val/1\.txt, line 2: class 2, but data\.yaml names 2 classes"):
        train_model(dataset_path, tmp_path / "run", SMALL_RECIPE)
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("_export_disabled")
def test_run_with_background_images_holds_out_val_split_without_modifying_dataset(tmp_path, caplog):
    empty_labels = {"labels/train/1.txt": "", "labels/train/2.txt": "\n\n"}
    dataset_path = write_files(write_shapes_dataset(tmp_path / "dataset", val=0), empty_labels)
    (dataset_path / "labels/train/3.txt").unlink()
    original_mtimes = {path: path.stat().st_mtime_ns for path in dataset_path.rglob("*")}
    caplog.set_level("INFO")
    train_model(dataset_path, tmp_path / "run", {**SMALL_RECIPE, "epochs": 2, "mosaic": 1, "mixup": 1})
    # The last 15% of 8 frames, rounded up, and one frame before them as a gap.
    assert "so 2 images are held out. 1 adjacent frame(s) are not used." in caplog.text
    assert "5 training images" in caplog.text
    assert all(math.isfinite(float(row["loss"])) for row in read_results(tmp_path / "run"))
    assert {path: path.stat().st_mtime_ns for path in dataset_path.rglob("*")} == original_mtimes


def test_train_model_rejects_old_torch_before_training(dataset_path, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1")
    with pytest.raises(UserError, match=r"training needs 2\.6"):
        train_model(dataset_path, tmp_path, {**SMALL_RECIPE, "model": "edgeyolo-nano"})
