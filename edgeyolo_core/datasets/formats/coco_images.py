"""Determines the directory that a COCO file's image names are relative to, which the format does not specify."""

from __future__ import annotations

import filecmp
import os
import posixpath
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Iterable, Iterator

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.formats.file_discovery import fold_name, list_subdirectories, resolve_case_insensitive
from edgeyolo_core.datasets.formats.raw_annotations import PathCheck
from edgeyolo_core.datasets.formats.split_names import parse_split_name

_SAMPLE_SIZE = 50
_MAX_TAIL_COMPONENTS = 4
_FULL_NAME = 0
_IMAGE_DIRECTORY_PATTERN = re.compile("image|img|picture|photo|frame|^data$", re.IGNORECASE)


@dataclass(frozen=True)
class _Candidate:
    """One way to map image names to paths."""

    directory: Path
    tail_length: int
    """The number of trailing path components of a name that are joined to `directory`, or `_FULL_NAME`."""
    matches: dict[str, str]
    """The real path of each sampled name that exists under this mapping."""

    @property
    def image_count(self) -> int:
        return len(set(self.matches.values()))


def resolve_image_paths(file: Path, names: list[str], split: str, check_path: PathCheck) -> list[str]:
    """Return the path of each image of a COCO file, by ranking nearby directories on a sample of the names.

    Args:
        file: The COCO JSON file.
        names: Its `file_name` values. Some tools write absolute paths from another machine, of which only the
            trailing components are still valid.
        split: The split of `file`. A directory that is named after it ranks higher.
        check_path: Raises `UserError` for an image that must not be opened.

    Raises:
        UserError: If no directory has the images, two directories rank equally, or two names map to one file.
    """
    distances = _find_nearby_directories(file.parent)
    sampled_names = list(dict.fromkeys(names[:: max(1, len(names) // _SAMPLE_SIZE)]))
    candidates = [
        candidate for candidate in _iterate_candidates(file.parent, distances, sampled_names) if candidate.matches
    ]
    if not candidates:
        raise UserError(
            f"{file} lists {names[0]}, which is not in any nearby directory. Put the images in {file.parent}/images."
        )

    def compute_rank(candidate: _Candidate) -> tuple[int, ...]:
        # Saturates at half the sample, so that a few missing images do not select other images with the same names.
        coverage = min(2 * candidate.image_count, len(sampled_names))
        return (
            coverage,
            _score_name_mapping(candidate, check_path),
            _score_directory_name(candidate, file, split),
            candidate.tail_length,
            candidate.image_count,
            -distances[candidate.directory],
        )

    best, *others = sorted(candidates, key=compute_rank, reverse=True)
    for other in others:
        if compute_rank(other) == compute_rank(best) and other.matches != best.matches:
            raise UserError(
                f"The images of {file} could be those in {best.directory} or in {other.directory}. "
                "Move one of these directories elsewhere."
            )
    for other in others:
        if other.image_count > best.image_count and _has_identical_copies(other, best, check_path):
            best = other
    paths = [_join_name_tail(best.directory, name, best.tail_length) for name in names]
    if best.tail_length != _FULL_NAME:
        _check_unique_paths(file, names, paths)
    return paths


def _find_nearby_directories(directory: Path) -> dict[Path, int]:
    """Return the directories to search around `directory`, each with its distance rank."""
    # Only siblings that are named after images or a split: the others may be different datasets.
    siblings = [
        path
        for path in list_subdirectories(directory.parent)
        if parse_split_name(path.name) or _IMAGE_DIRECTORY_PATTERN.search(path.name)
    ]
    groups = [
        [directory],
        list_subdirectories(directory),
        _list_image_subdirectories(directory),
        [directory.parent],
        siblings,
        _list_image_subdirectories(directory.parent),
    ]
    # Reversed, so that a directory in two groups gets the smaller distance.
    return {path: distance for distance, group in reversed(list(enumerate(groups))) for path in group}


def _list_image_subdirectories(directory: Path) -> list[Path]:
    return list_subdirectories(Path(resolve_case_insensitive(str(directory / "images"))))


def _iterate_candidates(json_directory: Path, directories: Iterable[Path], names: list[str]) -> Iterator[_Candidate]:
    max_tail_length = min(_MAX_TAIL_COMPONENTS, max(name.count("/") for name in names))
    for directory, tail_length in product(directories, range(max_tail_length + 1)):
        # From the parent directory, a tail with a directory component could resolve into a sibling dataset.
        if tail_length >= 2 and directory == json_directory.parent:
            continue
        paths = {name: _join_name_tail(directory, name, tail_length) for name in names}
        matches = {name: os.path.realpath(path) for name, path in paths.items() if os.path.isfile(path)}
        yield _Candidate(directory, tail_length, matches)


def _score_name_mapping(candidate: _Candidate, check_path: PathCheck) -> int:
    """Rank full names above tails, unless they are disallowed absolute paths, as into a labeling tool's storage."""
    if candidate.tail_length != _FULL_NAME:
        return 1
    name, image = next(iter(candidate.matches.items()))
    return 0 if os.path.isabs(name) and not _is_allowed(image, check_path) else 2


def _score_directory_name(candidate: _Candidate, file: Path, split: str) -> int:
    """Rank how strongly the candidate's directory is associated with the COCO `file` and its `split`."""
    # The naming convention of COCO and CVAT.
    if fold_name(file.stem) == fold_name(f"instances_{candidate.directory.name}"):
        return 3
    if parse_split_name(candidate.directory.name) == split:
        return 2
    if candidate.directory == file.parent:
        return 2 if candidate.tail_length == _FULL_NAME else 1
    return 0


def _has_identical_copies(candidate: _Candidate, reference: _Candidate, check_path: PathCheck) -> bool:
    """Return whether `candidate` has a byte-identical copy of every image that `reference` matches."""
    pairs = ((image, candidate.matches.get(name)) for name, image in reference.matches.items())
    return all(
        copy
        and _is_allowed(image, check_path)
        and _is_allowed(copy, check_path)
        and filecmp.cmp(image, copy, shallow=False)
        for image, copy in pairs
    )


def _join_name_tail(directory: Path, name: str, tail_length: int) -> str:
    tail = name if tail_length == _FULL_NAME else posixpath.join(*name.split("/")[-tail_length:])
    return resolve_case_insensitive(os.path.normpath(os.path.join(directory, tail)))


def _is_allowed(image: str, check_path: PathCheck) -> bool:
    try:
        check_path(image)
    except UserError:
        return False
    return True


def _check_unique_paths(file: Path, names: list[str], paths: list[str]) -> None:
    names_by_path: dict[str, str] = {}
    for name, path in zip(map(posixpath.normpath, names), paths):
        if names_by_path.setdefault(path, name) != name:
            raise UserError(
                f"{file} lists {names_by_path[path]} and {name}, but both resolve to {path}. "
                f"Recreate their parent directories in {file.parent}/images."
            )
