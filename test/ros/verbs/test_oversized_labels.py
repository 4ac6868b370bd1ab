"""Label files beyond a limit are rejected, even in a process with too little memory to load them."""

import os

import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import create_coco_content, create_voc_xml, write_files
from fixtures.memory_limit import capture_cli_error

IMAGE_FILES = {"1.jpg": (100, 100)}
IMAGE_AND_CLASS_FILES = {**IMAGE_FILES, "classes.txt": "a"}
VOC_OBJECT = "<object><name>{}</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></object>"
YAML_ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
XML_ENTITY_BOMB = '<!ENTITY e0 "x">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))


def test_dataset_rejects_yaml_alias_bomb(tmp_path):
    write_files(tmp_path, {"data.yaml": f"{YAML_ALIAS_BOMB}names: [a]\nnc: *a12"})
    assert "over 200,000 values" in capture_cli_error("dataset", tmp_path)


def test_eval_rejects_entity_bomb_deep_nesting_and_oversized_xml(tmp_path):
    files = {
        "1.xml": create_voc_xml("&e12;", prologue=f"<!DOCTYPE annotation [{XML_ENTITY_BOMB}]>"),
        "2.xml": "<a>" * 10**6,
        "3.xml": "",
    }
    os.truncate(write_files(tmp_path / "d", files) / "3.xml", 2 * 10**9)
    error_output = capture_cli_error("eval", "starter", "--data", tmp_path / "d")
    assert all(
        fragment in error_output
        for fragment in ("1.xml: its DOCTYPE", "2.xml: it is nested over 50", "3.xml is over 16 MB")
    )


def test_dataset_reports_coco_file_that_exceeds_available_memory(tmp_path):
    os.truncate(write_files(tmp_path, {"l.json": ""}) / "l.json", 2 * 10**9)
    assert "does not fit into the available memory" in capture_cli_error("dataset", tmp_path / "l.json")


@pytest.mark.parametrize(
    ("name", "size", "limit"),
    [("data.yaml", 4_000_001, "4 MB"), ("l.txt", 10**9 + 1, "1,000 MB"), ("l.json", 16 * 10**9 + 1, "16,000 MB")],
)
def test_read_dataset_rejects_file_above_size_limit(tmp_path, name, size, limit):
    os.truncate(write_files(tmp_path, {"data.yaml": "train: l.txt\nnames: [a]", name: ""}) / name, size)
    with pytest.raises(UserError, match=f"{name} is over {limit}"):
        read_dataset(tmp_path / name.replace("l.txt", "data.yaml"))
    (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lambda: {**IMAGE_AND_CLASS_FILES, "1.txt": "0 .5 .5 .1 .1\n" * 100_001}, r"1\.txt has 100,001 boxes"),
        (
            lambda: {**IMAGE_FILES, "l.json": create_coco_content([{"bbox": [1, 1, 1, 1]}] * 100_001)},
            r"1\.jpg has 100,001 boxes",
        ),
        (lambda: {"1.xml": f"<annotation>{'<object/>' * 100_001}</annotation>"}, r"1\.xml has 100,001 boxes"),
        (lambda: {"data.yaml": f"names: {list(range(10_001))}"}, "10,001 classes"),
        (lambda: {"l.json": create_coco_content([], [(n, f"c{n}") for n in range(10_001)])}, "10,001 classes"),
        (
            lambda: {"1.xml": f"<annotation>{''.join(map(VOC_OBJECT.format, range(10_001)))}</annotation>"},
            "10,001 classes",
        ),
    ],
    ids=["YOLO boxes", "COCO boxes", "VOC boxes", "YOLO classes", "COCO classes", "VOC classes"],
)
def test_read_dataset_rejects_too_many_boxes_or_classes(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_files(tmp_path, files()))
