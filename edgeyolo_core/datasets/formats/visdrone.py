"""Reads VisDrone-DET, which has one directory per split, each with images/ and annotations/."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

from edgeyolo_core.datasets.dataset import ANY_CLASS
from edgeyolo_core.datasets.formats.file_discovery import (
    find_files,
    get_stem,
    list_subdirectories,
    resolve_case_insensitive,
)
from edgeyolo_core.datasets.formats.raw_annotations import (
    ImageEntry,
    Label,
    PathCheck,
    RawAnnotations,
    parse_numbers,
    read_file_prefix,
    read_label_rows,
)
from edgeyolo_core.datasets.formats.split_names import infer_split

CLASSES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
# Category 0 is an ignored region, and the benchmark also ignores category 11, "others".
_MAX_CATEGORY = 11


def find_split_directories(directory: Path) -> list[Path]:
    """Return those of `directory` and its subdirectories that have images/ and VisDrone rows in annotations/."""
    return list(filter(_is_split_directory, (directory, *list_subdirectories(directory))))


def read_annotations(split_directories: Sequence[Path], check_path: PathCheck) -> RawAnnotations:
    """Read the labels in `split_directories`, calling `check_path` on each label file before it is read."""
    annotations = RawAnnotations("VisDrone", CLASSES, tuple(range(1, len(CLASSES) + 1)))
    errors = annotations.problems.errors
    for directory in split_directories:
        label_files_by_stem: dict[str, str] = {}
        for file in find_files(_resolve_subdirectory(directory, "annotations"), [".txt"]):
            check_path(file)
            first_file = label_files_by_stem.setdefault(get_stem(file), file)
            if first_file != file:
                errors.append(f"{first_file} and {file} are label files for the same image. Keep only one of them.")
        entries = annotations.splits.setdefault(infer_split(directory.name), [])
        images_by_stem: dict[str, str] = {}
        for image in find_files(_resolve_subdirectory(directory, "images")):
            file = label_files_by_stem.get(get_stem(image), "")
            first_image = images_by_stem.setdefault(get_stem(image), image)
            if file and first_image != image:
                errors.append(f"{file} matches both {first_image} and {image}. Rename one of the images.")
            entries.append(ImageEntry(image, file, read_label_rows(file, _parse_row, annotations) if file else []))
        for stem in sorted(label_files_by_stem.keys() - images_by_stem.keys()):
            errors.append(f"{label_files_by_stem[stem]} has no image. Restore it, or remove the labels.")
    return annotations


def _resolve_subdirectory(directory: Path, name: str) -> Path:
    return Path(resolve_case_insensitive(f"{directory}/{name}"))


def _is_split_directory(directory: Path) -> bool:
    if not _resolve_subdirectory(directory, "images").is_dir():
        return False
    # A directory named annotations can also contain YOLO labels.
    label_files = find_files(_resolve_subdirectory(directory, "annotations"), [".txt"], recursive=False)
    return any(map(_has_visdrone_rows, label_files))


def _has_visdrone_rows(file: str) -> bool:
    rows = read_file_prefix(file, 1024).split("\n")
    return any(len(re.findall("[,;]", row)) >= 5 or row.strip().count("\t") == 7 for row in rows[:5])


def _parse_row(row: str, line_number: int) -> Label:
    # Some official rows end in a comma, and a spreadsheet saves rows with semicolons or tabs.
    tokens = re.split("[,;\t]", row.rstrip(",; \t"))
    if len(tokens) != 8:
        raise ValueError(f"{len(tokens)} values, but a VisDrone row has 8, separated by commas. Fix the label.")
    left, top, width, height, score, category, _, _ = parse_numbers(tokens)
    if not (category.is_integer() and 0 <= category <= _MAX_CATEGORY):
        raise ValueError(f"category {category:g}, but VisDrone categories are 0 to {_MAX_CATEGORY}. Fix the label.")
    class_id = int(category) - 1 if 1 <= category <= len(CLASSES) else ANY_CLASS
    is_ignored = class_id == ANY_CLASS or score == 0
    return Label(class_id, (left, top, left + width, top + height), line_number, is_ignored)
