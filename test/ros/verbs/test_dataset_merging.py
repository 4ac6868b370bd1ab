import json

import pytest

from edgeyolo_ros.cli import main
from fixtures.datasets import create_coco_content, write_files, write_shapes_dataset


@pytest.fixture(autouse=True)
def _two_datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes_dataset(tmp_path / "shapes", train=2, val=1, side=32)
    content = create_coco_content([{"bbox": [1, 1, 9, 9]}], [(1, "box")])
    content["info"] = {"description": "Model-labelled by m.onnx\x1b[2J"}
    write_files(tmp_path / "boxes", {"l.json": content, "1.jpg": (100, 100)})


@pytest.mark.parametrize("data_arguments", [["shapes", "--data", "boxes"], ["--data", "shapes", "--data", "boxes"]])
def test_dataset_merges_datasets_with_class_map(tmp_path, capsys, data_arguments):
    options = ["--class-map", "red square=box", "classes=box", "--coco", "all.json"]
    assert main(["dataset", *data_arguments, *options]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == ["shapes + boxes: YOLO + COCO, 1 class", r"boxes: Model-labelled by m.onnx\x1b[2J"]
    assert {"Images 3 1", "box 3 1"} <= set(lines)
    coco = json.loads((tmp_path / "all.json").read_text())
    assert [image["id"] for image in coco["images"]] == [1, 2, 3, 4]
    assert coco["categories"] == [{"id": 1, "name": "box"}]
    assert "Model-labelled by m.onnx" in coco["info"]["description"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "No dataset was given"), (["shapes", "--data", "boxes", "--coco", "boxes/l.json"], "is in the dataset")],
)
def test_dataset_rejects_invalid_arguments(capsys, arguments, message):
    assert main(["dataset", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("verb", ["tune", "export", "eval"])
def test_verb_rejects_second_dataset(capsys, verb):
    pytest.importorskip("faster_coco_eval")
    with pytest.raises(SystemExit):
        main([verb, "starter", "--data", "shapes", "--data", "boxes"])
    assert "--data is given twice" in capsys.readouterr().err
