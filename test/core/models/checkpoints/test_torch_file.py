"""Tests `read_torch_file` with the installed torch and through each verb. test_read_torch_file.py needs no torch."""

import os

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.models.checkpoints.torch_file import read_torch_file
from edgeyolo_ros.cli import main
from fixtures.canary import create_canary_file
from fixtures.datasets import write_shapes_dataset
from fixtures.torch_files import Call, write_torch_file


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), train=2, val=1, side=64)


@pytest.mark.parametrize(
    "call", [Call(os.mkdir, "made"), Call(open, "canary"), Call(np.load, "canary"), Call(torch.load, "canary")]
)
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("export run/last.pt -o m.onnx", "code from a checkpoint is never run"),
        ("export run/last.pt --from edgeyolo -o m.onnx", "code from a checkpoint is never run"),
        ("eval run/last.pt --data DATA", "code from a checkpoint is never run"),
        ("train --data DATA --out new --model run/last.pt", "code from a checkpoint is never run"),
        ("train --data DATA --out run --resume", "code from a checkpoint is never run"),
        ("train --data DATA --out new teacher=run/last.pt", "code from a checkpoint is never run"),
        ("detect run/last.pt DATA/images/val", "is a checkpoint. Convert it to a model file"),
    ],
)
def test_verb_does_not_execute_code_in_checkpoint(
    dataset_path, tmp_path, monkeypatch, capsys, call, command_line, message
):
    monkeypatch.chdir(tmp_path)
    os.mkdir("run")
    torch.save({"format": "edgeyolo_ros", "format_version": 1, "origin": call}, "run/last.pt")
    with create_canary_file(tmp_path / "canary", b"secret") as was_opened:
        assert main(command_line.replace("DATA", str(dataset_path)).split()) == 1
        assert not was_opened()
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["canary", "run"]


@pytest.mark.parametrize(
    "create_tensor",
    [
        lambda: torch.empty(3, device="meta"),
        lambda: torch.zeros(3, dtype=torch.complex64),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.ones(3)._neg_view(),
    ],
)
def test_read_torch_file_rejects_tensor_that_is_not_a_plain_array(tmp_path, create_tensor):
    torch.save({"model": create_tensor()}, tmp_path / "c.pt")
    with pytest.raises(UserError, match="a tensor that is not a plain array"):
        read_torch_file(tmp_path / "c.pt")


@pytest.mark.parametrize("is_zip", [True, False])
def test_read_torch_file_accepts_parameters_and_tensors_with_attributes(tmp_path, is_zip):
    tensors = [torch.randn(2, 3).t(), torch.nn.Parameter(torch.randn(4))]
    for tensor in tensors:
        tensor.note = "an attribute"
    torch.save(tensors, tmp_path / "c.pt", _use_new_zipfile_serialization=is_zip)
    assert [array.tolist() for array in read_torch_file(tmp_path / "c.pt")] == [tensor.tolist() for tensor in tensors]


def test_torch_load_accepts_output_of_write_torch_file(tmp_path):
    path = write_torch_file(tmp_path / "c.pt", {"a": np.arange(6, dtype=np.float16).reshape(2, 3).T})
    assert torch.load(path, map_location="cpu", weights_only=True)["a"].tolist() == [[0, 3], [1, 4], [2, 5]]
