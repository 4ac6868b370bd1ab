"""Assigns the images of a YOLO dataset without a data.yaml to splits, by lists such as train.txt and valid.txt."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, Iterator

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.formats.file_discovery import ALL_IMAGE_SUFFIXES, find_files, fold_name
from edgeyolo_core.datasets.formats.raw_annotations import PathCheck, read_file_prefix
from edgeyolo_core.datasets.formats.split_names import (
    assign_lists_to_splits,
    infer_split_from_directories,
    infer_split_from_file_name,
    parse_split_name,
)
from edgeyolo_core.datasets.formats.yolo_images import MAX_PATH_LENGTH, MAX_TAIL_COMPONENTS, read_image_list


def find_list_files(directories: Iterable[Path], check_path: PathCheck) -> list[Path]:
    """Return the image lists in `directories` that are named after a split, calling `check_path` on each candidate."""
    text_files = (Path(file) for directory in directories for file in find_files(directory, [".txt"], recursive=False))
    candidates = list(filter(infer_split_from_file_name, text_files))
    for file in candidates:
        check_path(str(file))
    # The name is not sufficient: test.txt may be the label file of test.jpg.
    return list(filter(_is_image_list, candidates))


def group_images_by_split(directory: Path, list_files: list[Path], warnings: list[str]) -> dict[str, list[str]]:
    """Assign every image under `directory` to a split, by `list_files` or else by its directory names.

    A listed image that does not exist adds a message to `warnings`.

    Raises:
        UserError: If a list is invalid, or one of its lines matches several images.
    """
    images = find_files(directory)
    splits: dict[str, list[str]] = {}
    for list_directory in dict.fromkeys(file.parent for file in list_files):
        assignments = assign_lists_to_splits([file for file in list_files if file.parent == list_directory])
        # CVAT names an export's only list train.txt, even in a directory that is named after another split.
        is_nested_export = len(assignments) == 1 and list_directory != directory
        directory_split = parse_split_name(list_directory.name) if is_nested_export else None
        candidates = [image for image in images if image.startswith(f"{list_directory}/")] or images
        images_by_tail = _index_images_by_tail(candidates)
        parent_names = {_get_parent_name(image) for image in candidates}
        for split, file in assignments:
            for image in _match_list_entries(file, images_by_tail, parent_names, warnings):
                splits.setdefault(directory_split or split, []).append(image)
    listed_images = {image for split_images in splits.values() for image in split_images}
    for image in images:
        if image not in listed_images:
            splits.setdefault(infer_split_from_directories(image, directory), []).append(image)
    return splits


def _is_image_list(file: Path) -> bool:
    first_line = read_file_prefix(file, MAX_PATH_LENGTH).strip().partition("\n")[0]
    return first_line.strip().lower().endswith(ALL_IMAGE_SUFFIXES)


def _match_list_entries(
    file: Path, images_by_tail: dict[str, list[str]], parent_names: set[str], warnings: list[str]
) -> Iterator[str]:
    """Yield, for each line of `file`, the image whose path has the longest tail in common with it."""
    for line in read_image_list(file):
        tails = _list_path_tails(line)
        # If the line's directory exists, a bare file name must not match an image in another directory.
        if _get_parent_name(line) in parent_names:
            tails.pop()
        exact_tail = _list_path_tails(os.path.normpath(file.parent / line))[0]
        matches = next(filter(None, map(images_by_tail.get, [exact_tail, *tails])), [])
        if len(matches) > 1:
            raise UserError(
                f"{file} lists {line}, which could be {matches[0]} or {matches[1]}. "
                f"Write the paths relative to {file.parent}."
            )
        if not matches:
            warnings.append(f"{file} lists {line}, which does not exist.")
        yield from matches


def _index_images_by_tail(images: list[str]) -> dict[str, list[str]]:
    images_by_tail: dict[str, list[str]] = {}
    for image in images:
        for tail in _list_path_tails(image):
            images_by_tail.setdefault(tail, []).append(image)
    return images_by_tail


def _get_parent_name(path: str) -> str:
    return fold_name(os.path.basename(os.path.dirname(path)))


def _list_path_tails(path: str) -> list[str]:
    """Return the case-folded sequences of trailing components of `path`, longest first."""
    components = fold_name(path).split("/")[-MAX_TAIL_COMPONENTS:]
    return ["/".join(components[start:]) for start in range(len(components))]
