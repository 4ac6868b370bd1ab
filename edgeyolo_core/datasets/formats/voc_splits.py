"""Assigns the images of a Pascal VOC dataset to splits, by its image lists or else by directory names."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from edgeyolo_core.common.text_io import normalize_unicode, read_lines
from edgeyolo_core.datasets.formats.file_discovery import (
    ALL_IMAGE_SUFFIXES,
    find_files,
    fold_name,
    resolve_case_insensitive,
)
from edgeyolo_core.datasets.formats.raw_annotations import MAX_LIST_BYTES, ImageEntry, PathCheck, RawAnnotations
from edgeyolo_core.datasets.formats.split_names import (
    assign_lists_to_splits,
    infer_split_from_directories,
    parse_split_name,
)
from edgeyolo_core.datasets.formats.yolo_images import MAX_TAIL_COMPONENTS

_SUFFIXES = (*ALL_IMAGE_SUFFIXES, ".xml")
# PaddleDetection writes the image's path and then the XML file's.
_IMAGE_BEFORE_XML_PATTERN = re.compile(rf"({'|'.join(map(re.escape, ALL_IMAGE_SUFFIXES))})[\s,;]", re.IGNORECASE)


class _ImageList(NamedTuple):
    split: str
    file: Path
    lines: list[str]


def assign_splits(
    directory: Path, entries: dict[str, ImageEntry], annotations: RawAnnotations, check_path: PathCheck
) -> None:
    """Add `entries`, which are keyed by image path, to `annotations.splits`.

    `directory` is the dataset root. `check_path` is called on each image list before it is read.
    """

    @lru_cache(maxsize=None)
    def read_main_lists(root: Path) -> list[_ImageList]:
        return _read_lists(_find_list_files(root / "ImageSets/Main"), check_path)

    @lru_cache(maxsize=None)
    def find_root(image_directory: str) -> Path | None:
        """Return the nearest ancestor of `image_directory` that has lists in ImageSets/Main, or None."""
        start = Path(image_directory)
        ancestors = [path for path in (start, *start.parents) if directory in (path, *path.parents)]
        return next(filter(read_main_lists, ancestors or [start.parent]), None)

    images = sorted(entries)
    images_by_root: dict[Path | None, list[str]] = {}
    for image in images:
        images_by_root.setdefault(find_root(os.path.dirname(image)), []).append(image)
    splits: dict[str, str] = {}
    warnings = []
    for root, root_images in images_by_root.items():
        lists = read_main_lists(root) if root else _read_lists(_find_nonstandard_list_files(directory), check_path)
        listed_splits, missing_lines = _match_lists(lists, root or directory, root_images)
        # Nonstandard lists could be another tool's files: they exclude no image, and may match none.
        if not root:
            splits.update((image, infer_split_from_directories(image, directory)) for image in root_images)
        splits.update(listed_splits)
        if missing_lines and (root or listed_splits):
            list_directory = lists[0].file.parent
            warnings.append(
                f"{list_directory} lists {len(missing_lines)} images that do not exist, such as {missing_lines[0]}."
            )
    for image in images:
        if image in splits:
            annotations.splits.setdefault(splits[image], []).append(entries[image])
    if unlisted_images := [image for image in images if image not in splits]:
        count = len(unlisted_images)
        warnings.insert(0, f"{count} images are in no list under ImageSets/Main, such as {unlisted_images[0]}.")
    annotations.problems.warnings += warnings


def _find_list_files(list_directory: Path) -> list[tuple[str, Path]]:
    """Return (split, file) pairs. A later list overrides an earlier one, so trainval minus val is train."""
    files = list(map(Path, find_files(Path(resolve_case_insensitive(str(list_directory))), [".txt"], recursive=False)))
    # CVAT's name for the images that are in no subset.
    return [*(("train", file) for file in files if file.stem.lower() == "default"), *assign_lists_to_splits(files)]


def _find_nonstandard_list_files(directory: Path) -> list[tuple[str, Path]]:
    """Search ImageSets/, then `directory`. There, val.txt and val_list.txt match, but training_notes.txt does not."""
    return _find_list_files(directory / "ImageSets") or [
        (split, file)
        for split, file in _find_list_files(directory)
        if parse_split_name(file.stem.lower().replace("list", ""))
    ]


def _read_lists(files: Sequence[tuple[str, Path]], check_path: PathCheck) -> list[_ImageList]:
    lists = []
    for split, file in files:
        check_path(str(file))
        lines = read_lines(file, MAX_LIST_BYTES)
        # cat_train.txt is a list for classification, with a flag after each name.
        if lines and (file.stem.isalpha() or not all(re.search(r"\s-?[01]$", line) for line in lines)):
            lists.append(_ImageList(split, file, lines))
    return lists


def _match_lists(lists: Sequence[_ImageList], root: Path, images: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the split of each of `images` that a list names, and the lines that name no image."""
    index = _ImageIndex(root, images if lists else ())
    splits: dict[str, str] = {}
    missing_lines = []
    for split, _, lines in lists:
        for line in lines:
            if matches := index.find_images(line, split):
                splits.update(dict.fromkeys(matches, split))
            else:
                missing_lines.append(line)
    return splits, list(dict.fromkeys(missing_lines))


class _ImageIndex:
    """Looks up images by their path without suffix, relative to `root` or to a directory such as JPEGImages in it."""

    def __init__(self, root: Path, images: Sequence[str]) -> None:
        self._root = root
        self._by_name: dict[str, list[str]] = {}
        self._by_path: dict[str, list[str]] = {}
        prefix = os.path.join(root, "")
        for image in images:
            relative_path = image[len(prefix) :] if image.startswith(prefix) else os.path.relpath(image, root.parent)
            path = fold_name(os.path.splitext(relative_path)[0])
            self._by_path.setdefault(path, []).append(image)
            self._by_name.setdefault(path.split("/", 1)[-1], []).append(image)
        self._top_directories = {path.partition("/")[0] for path in self._by_path if "/" in path}

    def find_images(self, line: str, split: str) -> list[str]:
        """Return the images that the list entry `line` names, preferring an exact case match and then `split`."""
        for name in self._iterate_names(normalize_unicode(line.replace("\\", "/"))):
            matches = self._by_name.get(name.lower()) or self._by_path.get(name.lower(), [])
            if len(matches) > 1:
                same_case = [path for path in matches if normalize_unicode(os.path.splitext(path)[0]).endswith(name)]
                matches = same_case or matches
                return [path for path in matches if infer_split_from_directories(path, self._root) == split] or matches
            if matches:
                return matches
        return []

    def _iterate_names(self, line: str) -> Iterator[str]:
        """Yield `line`, then its path without suffix, with one leading directory removed at a time."""
        yield line
        if separator := _IMAGE_BEFORE_XML_PATTERN.search(line):
            line = line[: separator.end(1)]
        line = line.strip('"')
        if line.lower().endswith(_SUFFIXES):
            line = os.path.splitext(line)[0]
        parts = line.split("/")[-MAX_TAIL_COMPONENTS:]
        for start, part in enumerate(parts):
            yield "/".join(parts[start:])
            # The line's directory exists, so it must not match an image of the same name in another directory.
            if part.lower() in self._top_directories and part.lower() not in map(str.lower, parts[start + 1 :]):
                return
