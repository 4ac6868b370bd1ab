"""Infers a split (train, val or test) from the name of a file or directory."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Sequence

_IGNORED_WORDS = (
    *("annotation", "annotations", "instances", "labels", "images", "coco"),
    *("data", "dataset", "set", "split", "dev", "challenge", "v"),
)
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def parse_split_name(name: str) -> str | None:
    """Return the split that the last significant word of `name` denotes, or None.

    For example, instances_val2017 and val_images are val, but test_track is not a split.
    """
    words = [word for word in re.findall("[a-z]+", name.lower()) if word not in _IGNORED_WORDS]
    return _SPLIT_BY_WORD.get(words[-1]) if words else None


def infer_split(*names: str) -> str:
    """Return the split of the first of `names` that denotes one, or train if none does."""
    return next(filter(None, map(parse_split_name, names)), "train")


def infer_split_from_file_name(file: Path) -> str | None:
    """Return the last split word at any position in the stem of `file`, as in val_fixed.json, or None."""
    return next(reversed(_find_split_words(file)), None)


def infer_split_from_directories(file: str, root: Path) -> str:
    """Return the split of the innermost directory from `root` to `file` that denotes one, or train if none does."""
    directory_names = os.path.dirname(file)[len(str(root.parent)) :].split("/")
    return infer_split(*reversed(directory_names))


def assign_lists_to_splits(files: Sequence[Path]) -> list[tuple[str, Path]]:
    """Return (split, file) pairs for the image lists `files`, in the order train, val, test.

    A name such as val_2024.txt is used only if there is no plain val.txt. A name with two splits is never used.
    """
    splits_by_file = {file: set(_find_split_words(file)) for file in files}
    assignments = []
    for split in ("train", "val", "test"):
        candidates = [file for file in files if splits_by_file[file] == {split}]
        plain_names = [file for file in candidates if file.stem.isalpha()]
        assignments += [(split, file) for file in plain_names or candidates]
    return assignments


def _find_split_words(file: Path) -> list[str]:
    return list(filter(None, map(parse_split_name, re.findall("[a-z]+", file.stem.lower()))))
