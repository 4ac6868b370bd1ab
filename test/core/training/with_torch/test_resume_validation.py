"""A mutated checkpoint is either usable or rejected with a `UserError`."""

import copy
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.models.backbones.darknet import TinyDarknetSpec
from edgeyolo_core.models.checkpoints.native import load_checkpoint
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.necks.darknet import DarknetNeckSpec
from edgeyolo_core.training import run
from edgeyolo_core.training.resume_validation import validate_resume_state
from fixtures.datasets import write_shapes_dataset
from fixtures.mutations import JSON_STRUCTURES, mutate_container
from fixtures.networks import UNEXPECTED_TENSORS
from fixtures.runs import SMALL_RECIPE, read_results, train_one_step

REPLACEMENT_VALUES = JSON_STRUCTURES | UNEXPECTED_TENSORS


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), 4, 1, 64)


@pytest.fixture(scope="module")
def checkpoint_content(dataset_path, tmp_path_factory):
    """The content of last.pt after one epoch, of one step, with a very narrow network."""
    run_directory = tmp_path_factory.mktemp("run")
    backbone = TinyDarknetSpec((4, 8, 16))
    neck = DarknetNeckSpec((16, 32), tiny=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(NETWORKS, "yolov4_tiny", replace(NETWORKS["yolov4_tiny"], backbone=backbone, neck=neck))
        patch.setattr(run, "convert_model", lambda *_: None)
        train_one_step(dataset_path, run_directory, {**SMALL_RECIPE, "model": "yolov4-tiny"})
        yield torch.load(run_directory / "last.pt", weights_only=True)


def resume_to_second_epoch(dataset_path, run_directory):
    """Return the `UserError` that rejects the run, or None if it completes."""
    try:
        run.train_model(dataset_path, run_directory, {"epochs": 2, "minutes": 0, "workers": 0}, resume=True)
    except UserError as error:
        return error
    return None


def load_valid_resume_state(path):
    state = load_checkpoint(path).training
    validate_resume_state(state, path)
    return state


def assert_run_completed(run_directory):
    step = load_valid_resume_state(run_directory / "last.pt")["progress"]["step"]
    last_row = read_results(run_directory)[-1]
    assert int(last_row["step"]) == step >= 2
    assert float(last_row["AP"]) == pytest.approx(load_checkpoint(run_directory / "best.pt").ap, rel=1e-4)


def test_unmodified_checkpoint_resumes_and_completes(dataset_path, checkpoint_content, tmp_path):
    """The property tests accept a rejection, so this one shows that their input is valid before mutation."""
    torch.save(checkpoint_content, tmp_path / "last.pt")
    assert resume_to_second_epoch(dataset_path, tmp_path) is None
    assert_run_completed(tmp_path)


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_mutated_checkpoint_is_rejected_by_name_or_has_valid_metadata(checkpoint_content, tmp_path, data):
    path = tmp_path / "mutated.pt"
    torch.save(mutate_container(data.draw, {**checkpoint_content, "training": None}, REPLACEMENT_VALUES), path)
    checkpoint = None
    try:
        checkpoint = load_checkpoint(path)
    except UserError as error:
        message = str(error)
    if checkpoint is None:
        assert str(path) in message
    else:
        info = checkpoint.network.spec.create_model_info(checkpoint.classes, checkpoint.size_wh, checkpoint.origin)
        assert info.from_json(info.to_json().encode()).classes == checkpoint.classes
        assert 0 <= (checkpoint.ap or 0) <= 100


@settings(max_examples=settings().max_examples // 10)
@given(st.data())
def test_mutated_run_completes_or_fails_without_corrupting_checkpoint(
    dataset_path, checkpoint_content, tmp_path_factory, data
):
    run_directory = tmp_path_factory.mktemp("resumed")
    path = run_directory / "last.pt"
    state = mutate_container(data.draw, checkpoint_content["training"], REPLACEMENT_VALUES)
    torch.save({**checkpoint_content, "training": state}, path)
    original_bytes = path.read_bytes()
    if resume_to_second_epoch(dataset_path, run_directory) is None:
        assert_run_completed(run_directory)
    else:
        # The checkpoint is rewritten only if the run passed validation and failed later, as by diverging.
        assert path.read_bytes() == original_bytes or load_valid_resume_state(path)["recipe"]["epochs"] == 2


@pytest.mark.parametrize(
    ("section", "overrides", "message"),
    [
        ("recipe", {"dropout": 0.1}, "from a newer version .*'dropout'.*Fine-tune it with --model"),
        ("progress", {"step": -1}, "step is -1"),
        ("progress", {"history": [{"AP": "high"}]}, "history is not a list of epoch metrics"),
    ],
)
def test_resume_error_names_corrupt_field(dataset_path, checkpoint_content, tmp_path, section, overrides, message):
    content = copy.deepcopy(checkpoint_content)
    content["training"][section].update(overrides)
    torch.save(content, tmp_path / "last.pt")
    with pytest.raises(UserError, match=message):
        run.train_model(dataset_path, tmp_path, {}, resume=True)


def test_resume_rejects_optimizer_state_with_wrong_shape(dataset_path, checkpoint_content, tmp_path):
    content = copy.deepcopy(checkpoint_content)
    content["training"]["learner"]["optimizer"]["state"][0]["exp_avg"] = torch.zeros(5)
    torch.save(content, tmp_path / "last.pt")
    with pytest.raises(UserError, match=r"last\.pt is corrupt.*does not match the network"):
        run.train_model(dataset_path, tmp_path, {}, resume=True)
