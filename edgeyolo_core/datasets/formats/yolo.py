"""Reads YOLO datasets, which have one text file per image, and a data.yaml or a class list."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, Sequence

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import CONTROL_CHARACTER
from edgeyolo_core.common.yaml_io import BACKSLASH_HINT, read_yaml
from edgeyolo_core.datasets.formats.darknet_lists import find_list_files, group_images_by_split
from edgeyolo_core.datasets.formats.file_discovery import (
    ALL_IMAGE_SUFFIXES,
    find_files,
    list_subdirectories,
    resolve_case_insensitive,
)
from edgeyolo_core.datasets.formats.raw_annotations import (
    ImageEntry,
    PathCheck,
    RawAnnotations,
    read_file_prefix,
    read_label_rows,
)
from edgeyolo_core.datasets.formats.split_names import parse_split_name
from edgeyolo_core.datasets.formats.yolo_images import MAX_PATH_LENGTH, collect_images, resolve_config_paths
from edgeyolo_core.datasets.formats.yolo_rows import RowParser
from edgeyolo_core.model_file.class_name_files import read_class_names, validate_class_names

_LABEL_DIRECTORY_NAMES = ("labels", "annotations")
_CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_PREFIX_BYTES = 1 << 18
_NAMES_KEY_PATTERN = re.compile(r"^[^\w\n]*names\W?:", re.MULTILINE)


def find_config_files(directory: Path) -> list[Path]:
    """Return at most one file: the data.yaml in `directory`, or else its YAML file with a `names` key.

    Raises:
        UserError: If several files qualify.
    """
    yaml_files = map(Path, find_files(directory, (".yaml", ".yml"), recursive=False))
    files = list(filter(_is_dataset_config, yaml_files))
    files = [file for file in files if file.name.lower() == "data.yaml"] or files
    if len(files) > 1:
        raise UserError(f"{directory} contains both {files[0].name} and {files[1].name}. Pass one of them.")
    return files


def find_class_lists(directory: Path) -> list[Path]:
    """Return files such as classes.txt, up to two levels below `directory`.

    LabelImg, Label Studio and Darknet write these instead of a data.yaml.
    """
    children = list_subdirectories(directory)
    grandchildren = [grandchild for child in children for grandchild in list_subdirectories(child)]
    return [
        file
        for parent in (directory, *children, *grandchildren)
        for file in map(Path, find_files(parent, _CLASS_LIST_NAMES, recursive=False))
        if file.name.lower() in _CLASS_LIST_NAMES
    ]


def read_annotations(config_file: Path, check_path: PathCheck) -> RawAnnotations:
    """Read the dataset that the data.yaml `config_file` describes, calling `check_path` on each label file.

    Raises:
        UserError: If `config_file` or an image list is invalid, or a `train` directory or list does not exist.
    """
    config = read_yaml(config_file)
    classes = _parse_class_names(config_file, config)
    annotations = RawAnnotations("YOLO", classes, tuple(range(len(classes))), is_normalized=True)
    root = next(iter(_parse_paths(config_file, "path", config.get("path", ""))), "")
    split_entries = [
        (key, split, entry)
        for key, value in config.items()
        if value and key.isalpha() and (split := parse_split_name(key))
        for entry in dict.fromkeys(_parse_paths(config_file, key, value))
        if entry not in ("null", "None", "~")
    ]
    resolved_paths = resolve_config_paths(config_file, root, [entry for *_, entry in split_entries])
    problems = annotations.problems
    images_by_split: dict[str, list[str]] = {}
    for key, split, entry in split_entries:
        if path := resolved_paths[entry]:
            images_by_split.setdefault(split, []).extend(collect_images(path, config_file))
        elif entry.lower().endswith(ALL_IMAGE_SUFFIXES):
            problems.errors.append(f"{config_file}: {key} lists {entry}, which does not exist. Restore or remove it.")
        elif split == "train":
            raise UserError(
                f"{config_file}: train is {entry}, which does not exist. Set it to an image directory or list."
            )
        else:
            problems.warnings.append(f"{config_file}: {key} is {entry}, which does not exist, so it is not used.")
    _read_labels(annotations, images_by_split, config_file, check_path, has_keypoints="kpt_shape" in config)
    return annotations


def read_annotations_with_class_lists(
    directory: Path, class_lists: Sequence[Path], check_path: PathCheck
) -> RawAnnotations:
    """Read the dataset in `directory` that has no data.yaml, calling `check_path` on each label file and image list.

    Raises:
        UserError: If the `class_lists` differ from each other, or a class list or image list is invalid.
    """
    classes = read_class_names(class_lists[0])
    for file in class_lists[1:]:
        if read_class_names(file) != classes:
            raise UserError(f"{class_lists[0]} and {file} name different classes. Make them identical.")
    _check_unique_names(class_lists[0], classes)
    annotations = RawAnnotations("YOLO", classes, tuple(range(len(classes))), is_normalized=True)
    list_files = find_list_files(dict.fromkeys([directory, *(file.parent for file in class_lists)]), check_path)
    images_by_split = group_images_by_split(directory, list_files, annotations.problems.warnings)
    _read_labels(annotations, images_by_split, class_lists[0], check_path, has_keypoints=False, list_files=list_files)
    return annotations


def _is_dataset_config(file: Path) -> bool:
    return file.name.lower() == "data.yaml" or bool(_NAMES_KEY_PATTERN.search(read_file_prefix(file, _PREFIX_BYTES)))


def _parse_class_names(file: Path, config: dict[str, Any]) -> tuple[str, ...]:
    names = config.get("names")
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise UserError(f"{file}: names has the keys {', '.join(names)}, but they must count from 0 without gaps.")
        names = [names[str(index)] for index in range(len(names))]
    if not (isinstance(names, list) and names and all(isinstance(name, str) and name for name in names)):
        raise UserError(f"{file} must list the classes, as in `names: [cone, cube]`.")
    if config.get("nc", str(len(names))) != str(len(names)):
        raise UserError(f"{file}: nc is {config['nc']}, but names has {len(names)} classes. Fix one, or remove nc.")
    classes = validate_class_names(names, file)
    _check_unique_names(file, classes)
    return classes


def _check_unique_names(file: Path, names: Sequence[str]) -> None:
    if duplicate := next((name for name, count in Counter(names).items() if count > 1), None):
        raise UserError(f"{file} names two classes {duplicate!r}. Give each a unique name.")


def _parse_paths(file: Path, key: str, value: Any) -> list[str]:
    paths = value if isinstance(value, list) else [value]
    for path in paths:
        if not isinstance(path, str) or len(path) > MAX_PATH_LENGTH:
            raise UserError(
                f"{file}: {key} must be one or more paths, each of a directory, an image or a list of images."
            )
        if CONTROL_CHARACTER.search(path.strip("\n")):
            raise UserError(f"{file}: {key} is {path!r}, with a control character. {BACKSLASH_HINT}")
    return [path.strip() for path in paths if path.strip()]


def _find_label_file(image: str) -> str:
    """Return the label file with images/ replaced by labels/, or else next to `image`. It may not exist."""
    base = os.path.splitext(image)[0]
    candidates = []
    if (index := base.lower().rfind("/images/")) >= 0:
        head, tail = base[:index], base[index + len("/images/") :]
        candidates = [f"{head}/{name}/{tail}.txt" for name in _LABEL_DIRECTORY_NAMES]
    candidates.append(f"{base}.txt")
    return next(filter(os.path.exists, map(resolve_case_insensitive, candidates)), candidates[0])


def _read_labels(
    annotations: RawAnnotations,
    images_by_split: dict[str, list[str]],
    names_file: Path,
    check_path: PathCheck,
    has_keypoints: bool,
    list_files: Sequence[Path] = (),
) -> None:
    """Fill `annotations.splits` from the label file of each image."""
    parser = RowParser(names_file, len(annotations.classes), has_keypoints)
    errors = annotations.problems.errors
    images_by_label_file: dict[str, str] = {}
    for split, images in images_by_split.items():
        entries = annotations.splits[split] = []
        for image in dict.fromkeys(images):
            label_file = _find_label_file(image)
            check_path(label_file)
            first_image = images_by_label_file.setdefault(label_file, image)
            if not os.path.exists(label_file):
                entries.append(ImageEntry(image, "", []))
                continue
            if first_image != image:
                errors.append(f"{label_file} matches both {first_image} and {image}. Rename one of the images.")
            entries.append(ImageEntry(image, label_file, read_label_rows(label_file, parser.parse_row, annotations)))
        if images and split != "test" and not any(entry.label_file for entry in entries):
            errors.append(f"No image in {split} has a label file. Expected, for example, {label_file}.")
    parser.resolve_ambiguous_rows(annotations)
    for directory in sorted({os.path.dirname(file) for file in images_by_label_file}):
        for file in find_files(Path(directory), [".txt"], recursive=False):
            is_class_list = os.path.basename(file).lower() in _CLASS_LIST_NAMES
            if file not in images_by_label_file and not is_class_list and Path(file) not in list_files:
                annotations.problems.warnings.append(f"{file} matches no image of the dataset, and is not used.")
