import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.models.checkpoints.native import Checkpoint, save_checkpoint
from edgeyolo_core.models.heads.decoupled import DecoupledPredictor
from fixtures.networks import create_randomized_network


def test_convert_writes_no_file_if_fusion_changes_outputs(tmp_path, monkeypatch):
    save_checkpoint(
        tmp_path / "c.pt",
        Checkpoint("edgeyolo_nano", create_randomized_network("edgeyolo_nano", 1), ("a",), (64, 64), ""),
    )
    fuse = DecoupledPredictor.fuse
    monkeypatch.setattr(DecoupledPredictor, "fuse", lambda self: (self.shift.data.add_(1), fuse(self)))
    with pytest.raises(UserError, match="differs from its source"):
        convert_model(tmp_path / "c.pt", tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()
