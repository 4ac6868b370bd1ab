"""Renames and merges classes for `--class-map OLD=NEW`, and finds the class names that need it."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.text_io import normalize_name
from edgeyolo_core.datasets.dataset import Dataset, Split
from edgeyolo_core.model_file.class_name_files import validate_class_name

_MAX_LISTED_CLASSES = 30


class ClassSpelling(NamedTuple):
    """A class name, and the index of the first class list that has it."""

    name: str
    list_index: int


def apply_class_map(datasets: Sequence[Dataset], assignments: Sequence[str]) -> list[Dataset]:
    """Return `datasets` with their classes renamed by the OLD=NEW `assignments`.

    All assignments apply at once, so `a=b` with `b=a` is a swap. Classes that get the same name are merged.

    Raises:
        UserError: An assignment is malformed or contradicts another, or no dataset has its OLD class.
    """
    classes = dict.fromkeys(name for dataset in datasets for name in dataset.classes)
    class_map: dict[str, str] = {}
    for assignment in assignments:
        old_name, new_name = _parse_assignment(assignment, classes, " or ".join(dataset.name for dataset in datasets))
        if class_map.setdefault(old_name, new_name) != new_name:
            raise UserError(
                f"--class-map renames {old_name!r} to both {class_map[old_name]!r} and {new_name!r}. Remove one."
            )
    return [_rename_classes(dataset, class_map) if class_map else dataset for dataset in datasets]


def check_class_spellings(datasets: Sequence[Dataset], selected_classes: Sequence[str] = ()) -> None:
    """Raise `UserError` if two `datasets` spell a class differently, such as Traffic_Cones and traffic cone.

    If there are `selected_classes`, only they count.
    """
    selected_keys = set(map(fold_class_name, selected_classes))
    conflicts, flags = [], []
    for first, second in find_spelling_conflicts([dataset.classes for dataset in datasets]):
        if fold_class_name(first.name) in selected_keys or not selected_keys:
            first_dataset, second_dataset = datasets[first.list_index], datasets[second.list_index]
            conflicts.append(f"{first_dataset.name} has {first.name!r}, and {second_dataset.name} has {second.name!r}")
            flags.append(f"--class-map {shlex.quote(f'{second.name}={first.name}')}")
    if conflicts:
        raise UserError(
            f"The datasets' classes conflict: {'; '.join(conflicts)}. To merge them, add {' '.join(flags)}. To keep "
            "two classes apart, map one of them to a distinct name."
        )


def find_spelling_conflicts(class_lists: Sequence[Sequence[str]]) -> Iterator[tuple[ClassSpelling, ClassSpelling]]:
    """Yield the first spelling of a class in `class_lists` with each later one that has its `fold_class_name`.

    Names that occur together in one list are distinct classes.
    """
    # For each folded name, the lists that have each of its spellings.
    spellings: dict[str, dict[str, set[int]]] = {}
    for list_index, classes in enumerate(class_lists):
        for name in classes:
            spellings.setdefault(fold_class_name(name), {}).setdefault(name, set()).add(list_index)
    for indices_by_name in spellings.values():
        (first_name, first_indices), *others = indices_by_name.items()
        for name, indices in others:
            if first_indices.isdisjoint(indices):
                yield ClassSpelling(first_name, min(first_indices)), ClassSpelling(name, min(indices))


def format_class_list(classes: Collection[str]) -> str:
    """Join the first 30 of `classes` with commas, followed by a count of the omitted ones."""
    listed = ", ".join(list(classes)[:_MAX_LISTED_CLASSES])
    omitted_count = len(classes) - _MAX_LISTED_CLASSES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def fold_class_name(name: str) -> str:
    """Return a key for `name` that ignores case, word separators and a plural s."""
    return re.sub(r"[ _-]|(?<=..)s$", "", name.casefold())


def _parse_assignment(assignment: str, classes: Collection[str], dataset_names: str) -> tuple[str, str]:
    """Split `assignment` after the longest prefix that is one of `classes`, since a name may contain "="."""
    flag = f"--class-map {assignment!r}"
    pairs = [(assignment[: match.start()], assignment[match.end() :]) for match in re.finditer("=", assignment)]
    if not pairs:
        raise UserError(f"{flag} is not OLD=NEW. Write it as in --class-map pedestrian=person.")
    known_pairs = [(old_text, new_text) for old_text, new_text in pairs if normalize_name(old_text) in classes]
    if not known_pairs:
        old_name = normalize_name(pairs[0][0])
        hint = format_suggestion(old_name, classes) or f" The classes are: {format_class_list(classes)}."
        raise UserError(f"{flag}: {old_name!r} is not a class of {dataset_names}.{hint}")
    old_text, new_text = known_pairs[-1]
    if not new_text.strip():
        raise UserError(f"{flag} has no new name. To drop a class, list the others in the classes setting.")
    if re.search(r"[,;\s].*=", new_text.strip()) and normalize_name(new_text) not in classes:
        raise UserError(f"{flag} has several assignments. Repeat --class-map for each.")
    return normalize_name(old_text), validate_class_name(new_text, "--class-map")


def _rename_classes(dataset: Dataset, class_map: Mapping[str, str]) -> Dataset:
    category_ids = _rename_category_ids(dict(zip(dataset.classes, dataset.category_ids)), class_map)
    class_ids = {name: class_id for class_id, name in enumerate(category_ids)}
    new_ids = [class_ids[class_map.get(name, name)] for name in dataset.classes]
    merged_ids = np.flatnonzero(np.bincount(np.array(new_ids, np.int64)) > 1)
    splits = {
        split_name: replace(
            _remove_identical_boxes(split.remap_classes(new_ids), merged_ids),
            category_ids=split.category_ids and _rename_category_ids(split.category_ids, class_map),
        )
        for split_name, split in dataset.splits.items()
    }
    return replace(dataset, classes=tuple(category_ids), category_ids=tuple(category_ids.values()), splits=splits)


def _rename_category_ids(category_ids: Mapping[str, int], class_map: Mapping[str, str]) -> dict[str, int]:
    """Return the ids by new name. A merged class has the id of the class that kept its name, or else of the first."""
    renamed: dict[str, int] = {}
    for name, category_id in category_ids.items():
        new_name = class_map.get(name, name)
        if new_name == name or new_name not in renamed:
            renamed[new_name] = category_id
    return renamed


def _remove_identical_boxes(split: Split, class_ids: np.ndarray) -> Split:
    """Keep one of each set of identical boxes of `class_ids`, such as one object labeled as both car and vehicle."""
    box_mask = ~np.isin(split.class_id, class_ids)
    box_indices = np.flatnonzero(~box_mask)
    rows = np.column_stack([split.box_image_indices, split.class_id, split.ignored, split.xyxy])[box_indices]
    # As raw bytes, rows sort several times faster than with np.unique's `axis`.
    row_bytes = rows.view(f"V{rows.itemsize * rows.shape[1]}").ravel()
    box_mask[box_indices[np.unique(row_bytes, return_index=True)[1]]] = True
    return split.select_subset(np.ones(len(split), bool), box_mask)
