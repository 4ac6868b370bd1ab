"""Resolves the image paths in a data.yaml and in image lists, which may have been written on another machine."""

from __future__ import annotations

import os
import re
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Collection

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.text_io import read_lines
from edgeyolo_core.datasets.formats.file_discovery import ALL_IMAGE_SUFFIXES, find_files, resolve_case_insensitive
from edgeyolo_core.datasets.formats.raw_annotations import MAX_LIST_BYTES
from edgeyolo_core.datasets.formats.split_names import infer_split_from_file_name

MAX_PATH_LENGTH = 4096
MAX_TAIL_COMPONENTS = 16
# Roboflow writes these paths for directories that are next to data.yaml, not above it.
_ROBOFLOW_PATH_PATTERN = re.compile(r"\.\./(train|valid|test)/images/?")


def resolve_config_paths(config_file: Path, root: str, entries: Collection[str]) -> dict[str, Path | None]:
    """Map each of `entries` to an existing directory, image or image list, or to None.

    Args:
        config_file: The data.yaml.
        root: The value of its `path` key, or "".
        entries: The paths under its `train`, `val` and `test` keys.
    """
    config_directory = Path(os.path.abspath(config_file)).parent
    root_path = _parse_path(root)
    is_roboflow_export = any(map(_ROBOFLOW_PATH_PATTERN.fullmatch, entries))
    name_counts = Counter(path.name for path in set(map(_parse_path, entries)))

    def resolve_entry(entry: Path) -> Path | None:
        candidates = [config_directory / root_path / entry] if root else []
        literal = config_directory / entry
        without_parent_references = config_directory / Path(
            *(component for component in entry.parts if component != "..")
        )
        candidates += (
            [without_parent_references, literal] if is_roboflow_export else [literal, without_parent_references]
        )
        # "images" alone could belong to another split, and so could a name in which two entries end.
        min_tail_length = 1 if name_counts[entry.name] == 1 and infer_split_from_file_name(entry) else 2
        components = (root_path / entry).parts
        tail_lengths = range(min(len(components), MAX_TAIL_COMPONENTS), min_tail_length - 1, -1)
        candidates += [config_directory / Path(*components[-length:]) for length in tail_lengths]
        paths = (resolve_case_insensitive(os.path.abspath(candidate)) for candidate in candidates)
        return next(map(Path, filter(os.path.exists, paths)), None)

    return {entry: resolve_entry(_parse_path(entry)) for entry in entries}


def collect_images(path: Path, config_file: Path) -> list[str]:
    """Return the images at `path`: a directory, an image or an image list that `config_file` references.

    Raises:
        UserError: If `path` is a pipe, a device, a distant ancestor of `config_file`, or an unusable list.
    """
    if path in config_file.parent.parent.parents:
        raise UserError(
            f"{config_file} references {path}, an ancestor directory that contains more than the dataset. "
            "Use the image directory."
        )
    if path.is_dir():
        return find_files(path)
    if not path.is_file():
        raise UserError(
            f"{config_file} references {path}, which is a pipe or a device. Use an image directory or list."
        )
    if path.name.lower().endswith(ALL_IMAGE_SUFFIXES):
        return [str(path)]
    return _resolve_image_list(path, config_file)


def read_image_list(file: Path) -> list[str]:
    """Return the image paths in `file` with forward slashes. Raise `UserError` if a line is not an image path."""
    lines = read_lines(file, MAX_LIST_BYTES)
    # The path policy does not restrict lists, so the message must not disclose the content of an arbitrary file.
    for position, line in enumerate(lines, 1):
        if not line.lower().endswith(ALL_IMAGE_SUFFIXES) or len(line) > MAX_PATH_LENGTH:
            raise UserError(
                f"{file} is not an image list: entry {position} does not end in an image suffix such as .jpg or .png. "
                "Write one path on each line, without quotes."
            )
    return [str(_parse_path(line)) for line in lines]


def _resolve_image_list(file: Path, config_file: Path) -> list[str]:
    lines = read_image_list(file)
    if not lines:
        return []
    base_directories = (file.parent, config_file.absolute().parent)
    # In Darknet and CVAT lists, the first component is data/, the directory of the list itself.
    for skip_count, base in product((0, 1), base_directories):
        images = [os.path.normpath(os.path.join(base, line.split("/", skip_count)[-1])) for line in lines]
        if any(map(os.path.isfile, map(resolve_case_insensitive, images))):
            return list(map(resolve_case_insensitive, images))
    # Of a path from another machine, only the trailing components are valid.
    components = lines[0].split("/")
    for skip_count, base in product(range(2, len(components) - 1), base_directories):
        if os.path.isfile(resolve_case_insensitive(os.path.join(base, *components[skip_count:]))):
            images = [os.path.normpath(os.path.join(base, *line.split("/")[skip_count:])) for line in lines]
            return list(map(resolve_case_insensitive, images))
    raise UserError(
        f"{file} lists {lines[0]}, but none of its images exists. Write the paths relative to {file.parent}."
    )


def _parse_path(text: str) -> Path:
    """Convert a Windows or POSIX path: drop a drive letter, and expand `~`."""
    posix = text.replace("\\", "/")
    return Path(posix[2:] if posix[1:3] == ":/" else os.path.expanduser(posix))
