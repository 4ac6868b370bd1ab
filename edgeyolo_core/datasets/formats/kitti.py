"""Reads KITTI's object labels, as KITTI, CVAT and NVIDIA TAO write them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

from edgeyolo_core.common.text_io import read_lines
from edgeyolo_core.datasets.dataset import ANY_CLASS
from edgeyolo_core.datasets.formats.class_index import ClassIndex
from edgeyolo_core.datasets.formats.file_discovery import get_stem, resolve_case_insensitive
from edgeyolo_core.datasets.formats.raw_annotations import Label, PathCheck, RawAnnotations, parse_numbers
from edgeyolo_core.datasets.formats.text_labels import NUMBER_PATTERN, find_label_files, read_label_files

# A name and 14 numbers, or 15 with a score. The name and the integer occlusion state exclude a YOLO polygon.
_ROW_PATTERN = re.compile(
    rf"^[ \t]*(?!{NUMBER_PATTERN}\s)\S.*?[ \t]{NUMBER_PATTERN}[ \t]+-?\d(?:[.,]0*)?"
    rf"(?:[ \t]+{NUMBER_PATTERN}){{12,13}}[ \t]*$",
    re.MULTILINE,
)
_VALUE_COUNT = 14
_IGNORED_NAME = "dontcare"


def find_annotation_files(directory: Path) -> list[str]:
    """Return the KITTI label files under `directory`."""
    return find_label_files(directory, _ROW_PATTERN)


def read_annotations(directory: Path, files: Sequence[str], check_path: PathCheck) -> RawAnnotations:
    """Read the label `files` of the dataset in `directory`, calling `check_path` on each file before it is read."""
    annotations = RawAnnotations("KITTI", (), ())
    read_label_files(annotations, directory, files, check_path, _ROW_PATTERN, _parse_row)
    # test.txt is not read: it lists the unlabeled images of testing/, whose names repeat those of training/.
    val_list = Path(resolve_case_insensitive(f"{directory}/ImageSets/val.txt"))
    if val_list.exists() and "val" not in annotations.splits:
        check_path(str(val_list))
        val_stems = set(read_lines(val_list))
        entries = annotations.splits.get("train", [])
        annotations.splits["train"] = [entry for entry in entries if get_stem(entry.image) not in val_stems]
        annotations.splits["val"] = [entry for entry in entries if get_stem(entry.image) in val_stems]
    return annotations


def _parse_row(class_index: ClassIndex, row: str, line_number: int) -> Label:
    tokens = row.split()
    # CVAT writes class names with spaces verbatim.
    name_length = 1
    while name_length < len(tokens) and tokens[name_length][0] not in "0123456789-+.":
        name_length += 1
    value_count = len(tokens) - name_length
    if not _VALUE_COUNT <= value_count <= _VALUE_COUNT + 1:
        raise ValueError(
            f"{value_count} values after the class name, but a KITTI row has {_VALUE_COUNT} and an optional score. "
            "Fix the label."
        )
    if value_count > _VALUE_COUNT and abs(parse_numbers([tokens[name_length]])[0]) > 1:
        raise ValueError(
            f"truncation is {tokens[name_length]}, but must be at most 1. If that number is part of the class name, "
            "replace the space before it with an underscore."
        )
    xyxy = parse_numbers(tokens[name_length + 3 : name_length + 7])
    name = tokens[0] if name_length == 1 else " ".join(tokens[:name_length])
    if name.lower() == _IGNORED_NAME:
        return Label(ANY_CLASS, xyxy, line_number, True)
    return Label(class_index[name], xyxy, line_number)
