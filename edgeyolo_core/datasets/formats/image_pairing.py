"""Pairs label files with the images that have their stem, for the formats with one label file per image."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Collection, Iterable, Iterator

from edgeyolo_core.datasets.formats.file_discovery import find_files, get_stem, list_subdirectories
from edgeyolo_core.datasets.formats.raw_annotations import RawAnnotations
from edgeyolo_core.datasets.formats.split_names import parse_split_name

_LABEL_DIRECTORY_PATTERN = re.compile("label|annot|json|^anns?$|^gts?$", re.IGNORECASE)
_IMAGE_DIRECTORY_PATTERN = re.compile("image|img|frame|^data$", re.IGNORECASE)
_WORD_PATTERN = re.compile(r"\d+|[^\W\d_]+")
# DOTA's train/labelTxt-v1.0/labelTxt has the labels of train/images.
_MAX_ANCESTOR_COUNT = 2


def group_by_directory(files: Iterable[str]) -> dict[str, list[str]]:
    """Group the absolute paths `files` by their directory."""
    groups: dict[str, list[str]] = {}
    for file in files:
        groups.setdefault(file.rpartition("/")[0], []).append(file)
    return groups


def index_images(label_directory: str, stems: Collection[str], root: Path) -> dict[str, list[str]]:
    """Group by case-folded stem the images of the nearest directory that has one of the case-folded `stems`.

    The search starts at `label_directory`, which is in the dataset directory `root`.
    """
    for directory, recursive in _iterate_image_directories(Path(label_directory), root):
        images_by_stem: dict[str, list[str]] = {}
        for image in find_files(directory, recursive=recursive):
            images_by_stem.setdefault(get_stem(image).lower(), []).append(image)
        if not images_by_stem.keys().isdisjoint(stems):
            return images_by_stem
    return {}


def select_image(label_file: str, images: list[str], annotations: RawAnnotations) -> str | None:
    """Return the only one of `images` for `label_file`. Otherwise add an error to `annotations`, and return None."""
    if len(images) > 1:
        images = [image for image in images if get_stem(image) == get_stem(label_file)] or images
    if len(images) == 1:
        return images[0]
    annotations.problems.errors.append(
        f"{label_file} matches both {images[0]} and {images[1]}. Rename one of the images."
        if images
        else f"{label_file} has no image with a matching name. Restore it, or remove the labels."
    )
    return None


def _iterate_image_directories(label_directory: Path, root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield (directory, whether to search it recursively) in order of preference."""
    yield label_directory, False
    # KITTI's data_object_label_2/training/label_2 has the labels of data_object_image_2/training/image_2.
    yield root / os.path.relpath(label_directory, root).replace("label", "image"), False
    for ancestor in [label_directory, *label_directory.parents][:_MAX_ANCESTOR_COUNT]:
        if _LABEL_DIRECTORY_PATTERN.search(ancestor.name):
            tail = label_directory.relative_to(ancestor)
            for sibling in _list_sibling_image_directories(ancestor):
                yield sibling / tail, False
                # labels/val must not be paired with images/train, whose names may be the same.
                if not (tail.name and any(parse_split_name(path.name) for path in list_subdirectories(sibling))):
                    yield sibling, True
            yield ancestor.parent / tail, False


def _list_sibling_image_directories(label_directory: Path) -> list[Path]:
    """Return the image directories beside `label_directory`, those that share most words with its name first.

    images_train and images_val, or images_cam1 and images_cam2, may have the same file names.
    """
    words = set(_WORD_PATTERN.findall(label_directory.name.lower()))
    split = parse_split_name(label_directory.name)
    siblings = [
        sibling
        for sibling in list_subdirectories(label_directory.parent)
        if _IMAGE_DIRECTORY_PATTERN.search(sibling.name)
        and (split is None or parse_split_name(sibling.name) in (None, split))
    ]
    return sorted(siblings, key=lambda sibling: -len(words.intersection(_WORD_PATTERN.findall(sibling.name.lower()))))
