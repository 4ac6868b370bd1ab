import pytest

from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_ros.cli import main
from fixtures.spot_model import write_spot_yolox


@pytest.fixture(autouse=True)
def _working_directory_with_source_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spot_yolox(tmp_path / "s.onnx", 64)
    (tmp_path / "three.txt").write_text("a\nb\nc\n")
    (tmp_path / "two.txt").write_text("a\nb\n")


def test_export_converts_yolox_file_with_class_list(tmp_path, capsys):
    assert main(["export", "s.onnx", "--from", "yolox", "--classes", "three.txt", "-o", "new/m.onnx"]) == 0
    summary_line, dla_line = capsys.readouterr().out.splitlines()
    assert "3 classes, default size 64x64, fp32" in summary_line
    assert "within the limits of a Jetson's DLA" in dla_line
    assert ModelFile.read(tmp_path / "new/m.onnx").info.classes == ("a", "b", "c")


def test_export_overrides_class_names_and_size_of_model_file(spot_model, tmp_path):
    assert main(["export", str(spot_model), "--classes", "three.txt", "--size", "320x256", "-o", "m.onnx"]) == 0
    exported = ModelFile.read(tmp_path / "m.onnx")
    original = ModelFile.read(spot_model)
    assert (exported.info.classes, exported.info.default_wh) == (("a", "b", "c"), (320, 256))
    assert exported.to_onnx(None).graph == original.to_onnx(None).graph


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("s.onnx -o m.onnx", "--from PROJECT"),
        ("s.onnx --from yolox -o m.onnx", "predicts 3 classes, but does not name them"),
        ("s.onnx --from yolox --classes two.txt -o m.onnx", "predicts 3 classes, but 2 names were found"),
        ("s.onnx --from yolox --classes none.txt -o m.onnx", "none.txt: No such file"),
        ("s.onnx --from yolox --classes three.txt -o s.onnx", "is the source itself"),
        ("s.onnx --from yolox --size 100x100 -o m.onnx", "multiples of 32"),
        ("s.onnx --from yolox -o m.engine", "must end in .onnx"),
        ("none.pth -o m.onnx", "neither a file nor a known name"),
    ],
)
def test_export_reports_invalid_argument_and_writes_nothing(tmp_path, capsys, arguments, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["export", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
