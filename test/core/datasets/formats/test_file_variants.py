"""One small dataset in every format, with the text and file name variants of Windows, macOS and editors."""

import json
import os
import re
import subprocess
import sys
import unicodedata

import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, create_coco_content, create_voc_xml, write_files

CLASS_NAME = "cône vert"
ROW = "0 0.2 0.3025 0.2 0.195\n"
IMAGE_WH = (100, 100)
YOLO_FILES = {"été 1/images/café 1.jpg": IMAGE_WH, "été 1/labels/café 1.txt": ROW}
COCO_CONTENT = create_coco_content([{"bbox": [10, 20.5, 20, 19.5]}], [(1, CLASS_NAME)], ["café 1.jpg"])
DATASETS = {
    "YOLO": {**YOLO_FILES, "data.yaml": f"train: été 1/images\nnames:\n  0: {CLASS_NAME}\n"},
    "YOLO list": {
        **YOLO_FILES,
        "data.yaml": f"train: l.txt\nnames: [{CLASS_NAME}]\n",
        "l.txt": "été 1/images/café 1.jpg\n",
    },
    "classes.txt": {**YOLO_FILES, "classes.txt": f"{CLASS_NAME}\n"},
    "COCO": {
        "annotations/l.json": json.dumps(COCO_CONTENT, indent=1, ensure_ascii=False),
        "images/café 1.jpg": IMAGE_WH,
    },
    "VOC": {
        "Annotations/été/café 1.xml": create_voc_xml(CLASS_NAME),
        "JPEGImages/été/café 1.jpg": IMAGE_WH,
        "ImageSets/Main/train.txt": "été/café 1\n",
    },
    "VisDrone": {"annotations/café 1.txt": "10, 20.5, 20, 19.5, 1, 4, 0, 0\n", "images/café 1.jpg": IMAGE_WH},
}


def to_nfd(text):
    return unicodedata.normalize("NFD", text)


def uppercase_suffix(name):
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{suffix.upper()}"


TEXT_VARIANTS = {
    "unchanged": str,
    "BOM": lambda text: f"\ufeff{text}",
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(": ", ":\t").replace("\n", "\t\n").replace(" 0.", "\t0."),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n \n\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "NFD": to_nfd,
    "backslashes": lambda text: text.replace("1/images/", "1\\images\\").replace("1/", "1\\").replace("é/", "é\\"),
}
FILE_NAME_VARIANTS = {
    "uppercase suffixes": uppercase_suffix,
    "uppercase directories": lambda name: re.sub(r"(?i)\b[a-z]+/", lambda match: match[0].upper(), name),
    "NFD": to_nfd,
    "NFD in image names only": lambda name: to_nfd(name) if name.endswith(".jpg") else name,
}


def assert_reads_expected_box(directory, files, format_name):
    dataset = read_dataset(write_files(directory / "mes données [1]", files))
    assert (dataset.problems.errors, dataset.problems.warnings) == ([], [])
    assert list(collect_labels(dataset).values()) == [
        [("car" if format_name == "VisDrone" else CLASS_NAME, 10, 20.5, 30, 40)]
    ]


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("format_name", DATASETS)
def test_read_dataset_accepts_text_variant(tmp_path, format_name, variant):
    files = {
        name: TEXT_VARIANTS[variant](text) if isinstance(text, str) else text
        for name, text in DATASETS[format_name].items()
    }
    assert_reads_expected_box(tmp_path, files, format_name)


@pytest.mark.parametrize("variant", FILE_NAME_VARIANTS)
@pytest.mark.parametrize("format_name", DATASETS)
def test_read_dataset_accepts_file_name_variant(tmp_path, format_name, variant):
    assert_reads_expected_box(
        tmp_path,
        {FILE_NAME_VARIANTS[variant](name): content for name, content in DATASETS[format_name].items()},
        format_name,
    )


@pytest.mark.parametrize("format_name", DATASETS)
def test_label_files_and_lists_accept_tab_only_lines(tmp_path, format_name):
    files = dict(DATASETS[format_name])
    for name, content in files.items():
        if name.endswith((".txt", ".json", ".xml")):
            files[name] = content.replace("\n", "\n\t\n\n")
    assert_reads_expected_box(tmp_path, files, format_name)


def test_image_list_accepts_absolute_windows_paths(tmp_path):
    assert_reads_expected_box(
        tmp_path, {**DATASETS["YOLO list"], "l.txt": "D:\\my sets\\cones\\été 1\\images\\café 1.jpg\r\n"}, "YOLO"
    )


def test_data_yaml_rejects_backslash_escape_in_double_quotes(tmp_path):
    files = {**YOLO_FILES, "data.yaml": 'train: été 1\nval: "images\\val"\nnames: [a]'}
    with pytest.raises(UserError, match=r"val is 'images\\x0bal'.* in single quotes"):
        read_dataset(write_files(tmp_path, files))


def test_read_dataset_rejects_non_ascii_path_in_ascii_locale(tmp_path):
    files = {**DATASETS["YOLO list"], "1.jpg": IMAGE_WH, "1.txt": ROW, "l.txt": "1.jpg\nété 1/images/café 1.jpg\n"}
    program = (
        "import pathlib, sys; from edgeyolo_core.datasets.loader import read_dataset; "
        "read_dataset(pathlib.Path(sys.argv[1]))"
    )
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", program, write_files(tmp_path, files)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert re.search(r"UserError: The path .*\\xe9t\\xe9 1.* Use a UTF-8 locale", result.stderr)


def test_class_names_match_across_unicode_normal_forms(tmp_path):
    files = {
        "1.xml": create_voc_xml(CLASS_NAME),
        "2.xml": create_voc_xml(to_nfd(CLASS_NAME)),
        "1.jpg": IMAGE_WH,
        "2.jpg": IMAGE_WH,
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert dataset.classes == dataset.select_classes([to_nfd(CLASS_NAME)]).classes == (CLASS_NAME,)


def test_holdout_and_fingerprint_ignore_unicode_normal_form(tmp_path):
    def create_dataset(directory_name, normalize):
        files = {"classes.txt": "a"}
        for name in (normalize(f"{letter}{index}") for letter in "éf" for index in range(10)):
            files.update({f"{name}.jpg": (8, 8), f"{name}.txt": ROW})
        return read_dataset(write_files(tmp_path / directory_name, files)).ensure_validation_split()

    original = create_dataset("original", str)
    copy = create_dataset("copy", to_nfd)
    assert list(map(to_nfd, collect_labels(original, "val"))) == list(collect_labels(copy, "val"))
    assert original.compute_fingerprint() == copy.compute_fingerprint()
    assert original.compute_identifier() == copy.compute_identifier()


@pytest.mark.parametrize(
    ("extra_file", "message"), [("images/café 1.png", "matches both"), ("annotations/café 1.TXT", "for the same image")]
)
def test_visdrone_reports_files_with_the_same_stem(tmp_path, extra_file, message):
    files = {**DATASETS["VisDrone"], extra_file: IMAGE_WH if extra_file.endswith("png") else ""}
    (error,) = read_dataset(write_files(tmp_path, files)).problems.errors
    assert message in error
