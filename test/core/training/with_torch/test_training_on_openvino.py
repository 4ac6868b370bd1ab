"""The verbs that need torch work with OpenVINO as the only backend, as on Python 3.15."""

from pathlib import Path

from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_ros.cli import main
from fixtures.cpu_backends import block_onnxruntime
from fixtures.released import DATASET, extract_file
from fixtures.runs import read_results


def test_search_trial_trains_with_teacher_and_exports_model(tmp_path, monkeypatch):
    """A trial is a complete `train` run."""
    block_onnxruntime(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    extract_file("best.pt", tmp_path)
    extract_file("fp32.onnx", tmp_path)
    command = "search --out search --trials 1 --model best.pt"
    settings = "rate=0.001..0.002 teacher=fp32.onnx epochs=1 batch=16 device=cpu"
    assert main([*command.split(), *settings.split(), "--data", str(DATASET)]) == 0
    run_directory = Path("search/trial_001")
    (row,) = read_results(run_directory)
    assert float(row["teacher"]) > 0
    assert ModelFile.read(run_directory / "best.onnx").info.classes == ("red square", "blue circle")
