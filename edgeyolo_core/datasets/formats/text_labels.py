"""Finds and reads the formats with one text file per image and a class name in each row: KITTI and DOTA."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Callable, Pattern, Sequence

from edgeyolo_core.datasets.formats.class_index import ClassIndex
from edgeyolo_core.datasets.formats.file_discovery import find_files, get_stem
from edgeyolo_core.datasets.formats.image_pairing import group_by_directory, index_images, select_image
from edgeyolo_core.datasets.formats.raw_annotations import (
    ImageEntry,
    Label,
    PathCheck,
    RawAnnotations,
    read_file_prefix,
    read_label_rows,
)
from edgeyolo_core.datasets.formats.split_names import infer_split_from_directories

NUMBER_PATTERN = r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
"""Includes a decimal comma, so that the format is detected and the row's error names that cause."""
_PREFIX_BYTES = 1024
_MAX_SAMPLE_COUNT = 20


def find_label_files(directory: Path, row_pattern: Pattern[str]) -> list[str]:
    """Return the text files of each directory under `directory` in which a sampled file matches `row_pattern`."""
    label_files = []
    for files in group_by_directory(find_files(directory, [".txt"])).values():
        prefixes = filter(None, (read_file_prefix(file, _PREFIX_BYTES) for file in files))
        if any(row_pattern.search(prefix) for _, prefix in zip(range(_MAX_SAMPLE_COUNT), prefixes)):
            label_files += files
    return label_files


def read_label_files(
    annotations: RawAnnotations,
    directory: Path,
    files: Sequence[str],
    check_path: PathCheck,
    row_pattern: Pattern[str],
    parse_row: Callable[[ClassIndex, str, int], Label | None],
) -> None:
    """Fill the classes and splits of `annotations` from the label `files` of the dataset in `directory`.

    Args:
        annotations: Receives the result and the problems.
        directory: The dataset root.
        files: The result of `find_label_files`.
        check_path: Called on each file before it is read.
        row_pattern: Distinguishes a label file that lacks its image from another file, such as a readme.
        parse_row: The callback of `read_label_rows`, with the dataset's classes as its first argument.
    """
    class_index = ClassIndex()
    parse_dataset_row = partial(parse_row, class_index)
    for label_directory, label_files in group_by_directory(files).items():
        stems = [get_stem(file).lower() for file in label_files]
        images_by_stem = index_images(label_directory, stems, directory)
        entries = annotations.splits.setdefault(infer_split_from_directories(label_files[0], directory), [])
        for file, stem in zip(label_files, stems):
            check_path(file)
            images = images_by_stem.get(stem, [])
            is_label_file = images or row_pattern.search(read_file_prefix(file, _PREFIX_BYTES))
            if is_label_file and (image := select_image(file, images, annotations)):
                class_index.source = file
                entries.append(ImageEntry(image, file, read_label_rows(file, parse_dataset_row, annotations)))
    class_index.store_classes(annotations, sort=True)
