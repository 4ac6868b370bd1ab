"""Restricts the files that a dataset may reference, since its paths and symbolic links are untrusted input."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.formats import coco
from edgeyolo_core.datasets.formats.file_discovery import ALL_IMAGE_SUFFIXES, find_files, get_stem, list_subdirectories
from edgeyolo_core.datasets.formats.raw_annotations import LABEL_DIRECTORY_NAMES
from edgeyolo_core.datasets.formats.split_names import parse_split_name

ALLOWED_DIRECTORIES_VARIABLE = "EDGEYOLO_DATA_FOLDERS"
_PER_IMAGE_LABEL_SUFFIXES = (".txt", ".xml")
# Excludes "picture" and "photo", which are typical names of personal directories.
_IMAGE_DIRECTORY_PATTERN = re.compile("image|img|frame|^data$", re.IGNORECASE)


class _ExternalDirectory(NamedTuple):
    """A directory outside the dataset, classified by its contents, which the dataset's author does not control."""

    is_in_dataset: bool
    has_dataset_images: bool
    paired_stems: set[str]
    """The stems that both an image and a label file in the directory have."""

    def is_allowed(self, file: str) -> bool:
        if file.lower().endswith(ALL_IMAGE_SUFFIXES):
            return self.is_in_dataset or self.has_dataset_images
        is_label_file = file.lower().endswith((*_PER_IMAGE_LABEL_SUFFIXES, ".json"))
        return is_label_file and (self.is_in_dataset or get_stem(file) in self.paired_stems)


class PathPolicy:
    """Decides which files the dataset at `dataset_path` may open.

    It allows the dataset's directory, the directories in `EDGEYOLO_DATA_FOLDERS`, and the images and label files of
    other datasets.
    """

    def __init__(self, dataset_path: Path) -> None:
        self._dataset_directory = (dataset_path if dataset_path.is_dir() else dataset_path.parent).resolve()
        configured = os.environ.get(ALLOWED_DIRECTORIES_VARIABLE, "").split(os.pathsep)
        allowed = [str(self._dataset_directory), *(os.path.expanduser(path) for path in configured if path)]
        self._allowed_prefixes = tuple(os.path.join(os.path.realpath(directory), "") for directory in allowed)
        self._real_directories: dict[str, str] = {}
        self._external_directories: dict[str, _ExternalDirectory] = {}

    def check_file(self, file: str | Path) -> None:
        """Raise `UserError` if `file` is not a regular file or is not allowed. Its reader reports a missing file."""
        try:
            mode = os.lstat(file).st_mode
            is_link = stat.S_ISLNK(mode)
            mode = os.stat(file).st_mode if is_link else mode
        except (OSError, ValueError):
            return
        if not stat.S_ISREG(mode):
            raise UserError(f"{file} is a directory, a pipe or a device, but must be a regular file. Remove it.")
        real_path = os.path.realpath(file) if is_link else self._resolve_parent_directory(str(file))
        if real_path.startswith(self._allowed_prefixes):
            return
        directory = os.path.dirname(real_path)
        if directory not in self._external_directories:
            self._external_directories[directory] = self._classify_directory(Path(directory))
        if not self._external_directories[directory].is_allowed(real_path):
            subject = f"{file} is" if real_path == str(file) else f"{file} resolves to {real_path}, which is"
            raise UserError(
                f"{subject} outside {self._dataset_directory} and is not an image or label file of another dataset, "
                f"so it is not opened. To allow it, set {ALLOWED_DIRECTORIES_VARIABLE} to {directory} or to a parent "
                "directory."
            )

    def check_files(self, files: list[Path]) -> list[Path]:
        """Call `check_file` on each of `files`, and return them."""
        for file in files:
            self.check_file(file)
        return files

    def _resolve_parent_directory(self, file: str) -> str:
        """Return the real path of a `file` that is not a symbolic link, with one `realpath` call per directory."""
        directory, name = os.path.split(file)
        if directory not in self._real_directories:
            self._real_directories[directory] = os.path.realpath(directory)
        return os.path.join(self._real_directories[directory], name)

    def _classify_directory(self, directory: Path) -> _ExternalDirectory:
        ancestors = (directory, *directory.parents)
        candidate_roots = [path.parent for path in ancestors if _is_dataset_subdirectory_name(path.name)]
        label_stems = set(map(get_stem, find_files(directory, _PER_IMAGE_LABEL_SUFFIXES, recursive=False)))
        paired_stems = label_stems & set(map(get_stem, find_files(directory, recursive=False)))
        dataset_parent = self._dataset_directory.parent
        # If the dataset path is a label directory, the dataset's root is its parent.
        is_label_directory = self._dataset_directory.name.lower() in LABEL_DIRECTORY_NAMES
        is_adjacent = dataset_parent in candidate_roots or (is_label_directory and dataset_parent in ancestors)
        # A directory such as ~/Images is personal, even though its name is typical of a dataset.
        has_typical_layout = directory.parent != Path.home() and (
            _is_dataset_subdirectory_name(directory.name) or _has_labels(directory.parent)
        )
        has_dataset_images = is_adjacent or has_typical_layout or bool(paired_stems) or _has_coco_file(directory)
        return _ExternalDirectory(any(map(_has_labels, candidate_roots)), has_dataset_images, paired_stems)


def _is_dataset_subdirectory_name(name: str) -> bool:
    return bool(
        name.lower() in LABEL_DIRECTORY_NAMES or parse_split_name(name) or _IMAGE_DIRECTORY_PATTERN.search(name)
    )


def _has_labels(root: Path) -> bool:
    has_label_directory = any(path.name.lower() in LABEL_DIRECTORY_NAMES for path in list_subdirectories(root))
    return has_label_directory or _has_coco_file(root)


def _has_coco_file(directory: Path) -> bool:
    return any(coco.is_coco_file(file) for file in find_files(directory, [".json"], recursive=False))
