"""Reads DOTA's quadrilaterals, which Roboflow exports as "YOLOv5 Oriented Bounding Boxes"."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

from edgeyolo_core.datasets.formats.class_index import ClassIndex
from edgeyolo_core.datasets.formats.raw_annotations import Label, PathCheck, RawAnnotations, parse_numbers
from edgeyolo_core.datasets.formats.shapes import convert_polygon
from edgeyolo_core.datasets.formats.text_labels import NUMBER_PATTERN, find_label_files, read_label_files

_HEADER_PREFIXES = ("imagesource:", "gsd:", "acquisition dates:")
# A header, or 8 numbers and a name. The name excludes YOLO's oriented boxes, which have 9 numbers.
_ROW_PATTERN = re.compile(
    rf"^imagesource:|^[ \t]*(?:{NUMBER_PATTERN}[ \t]+){{8}}(?!{NUMBER_PATTERN}(?!\S))\S", re.MULTILINE
)
# The development kit assigns this difficulty to an object that a tile's edge truncates.
_TRUNCATED_DIFFICULTY = "2"
_DIFFICULTIES = ("0", "1", _TRUNCATED_DIFFICULTY)


def find_annotation_files(directory: Path) -> list[str]:
    """Return the DOTA label files under `directory`."""
    return find_label_files(directory, _ROW_PATTERN)


def read_annotations(directory: Path, files: Sequence[str], check_path: PathCheck) -> RawAnnotations:
    """Read the label `files` of the dataset in `directory`, calling `check_path` on each file before it is read."""
    annotations = RawAnnotations("DOTA", (), (), has_amodal_boxes=True)
    read_label_files(annotations, directory, files, check_path, _ROW_PATTERN, _parse_row)
    return annotations


def _parse_row(class_index: ClassIndex, row: str, line_number: int) -> Label | None:
    tokens = row.split()
    if len(tokens) < 9:
        if row.startswith(_HEADER_PREFIXES):
            return None
        raise ValueError(
            f"{len(tokens)} values, but a DOTA row has 8 coordinates, a class name and an optional difficulty. "
            "Fix the label."
        )
    xyxy, polygon = convert_polygon(parse_numbers(tokens[:8]))
    difficulty = tokens.pop() if len(tokens) > 9 and not tokens[-1][0].isalpha() else "0"
    if difficulty not in _DIFFICULTIES:
        raise ValueError(f"difficulty is {difficulty[:40]!r}, but must be 0, 1 or 2. Fix the label.")
    name = " ".join(tokens[8:])
    return Label(class_index[name], xyxy, line_number, difficulty == _TRUNCATED_DIFFICULTY, 0.0, polygon)
