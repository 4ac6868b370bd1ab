"""Reads and validates datasets."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Sequence

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.garbage_collection import suspend_garbage_collection
from edgeyolo_core.common.text_io import CONTROL_CHARACTER, escape_control_characters
from edgeyolo_core.datasets.class_map import apply_class_map
from edgeyolo_core.datasets.dataset import Dataset, format_problem_list
from edgeyolo_core.datasets.format_detection import read_raw_annotations
from edgeyolo_core.datasets.formats import background, coco
from edgeyolo_core.datasets.formats.file_discovery import cache_directory_listings
from edgeyolo_core.datasets.formats.raw_annotations import MAX_BOXES_IN_IMAGE, RawAnnotations, format_box_limit_error
from edgeyolo_core.datasets.path_policy import PathPolicy
from edgeyolo_core.datasets.unused_files import report_unused_files
from edgeyolo_core.datasets.validation import validate_annotations

log = logging.getLogger(__name__)


@suspend_garbage_collection()
@cache_directory_listings()
def read_dataset(path: Path, only_split: str | None = None, allow_background: bool = False) -> Dataset:
    """Load and validate the dataset at `path`: a directory, a data.yaml, a COCO JSON or a CVAT XML file.

    Invalid labels and images do not raise an exception. They are listed in the result's `problems`. If the dataset
    has the split `only_split`, the result omits the other splits, whose images are not opened. With
    `allow_background`, a directory of images without labels is a dataset without classes.

    Raises:
        UserError: If the dataset is missing or unreadable, has an unknown format, exceeds a limit, or references a
            file that `PathPolicy` rejects.
    """
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. Pass a directory, a data.yaml or a COCO JSON file.")
    path = Path(os.path.abspath(path))
    try:
        policy = PathPolicy(path)
        annotations = read_raw_annotations(path, policy, allow_background)
        _check_entries(annotations, policy)
        if annotations.format != background.FORMAT_NAME:
            report_unused_files(annotations, path)
        dataset = validate_annotations(annotations, path, only_split)
    except UserError as error:
        raise UserError(escape_control_characters(str(error))) from error
    except OSError as error:
        message = f"{error.filename or path} cannot be read: {error.strerror}."
        raise UserError(escape_control_characters(message)) from error
    except UnicodeEncodeError as error:
        raise UserError(
            f"The path {error.object!a} cannot be represented in the file system encoding, {error.encoding}. "
            "Use a UTF-8 locale, such as LC_ALL=C.UTF-8."
        ) from error
    except MemoryError as error:
        raise UserError(f"{path} does not fit into the available memory. Use a subset of it.") from error
    for messages in (dataset.problems.errors, dataset.problems.warnings):
        messages[:] = map(escape_control_characters, messages)
    return dataset


def read_datasets(paths: Sequence[Path]) -> list[Dataset]:
    """Call `read_dataset` once on each distinct one of `paths`.

    Among several, a directory may hold only background, and a dataset with only unlabeled images is skipped.
    """
    distinct_paths: dict[str, Path] = {}
    for path in paths:
        distinct_paths.setdefault(os.path.realpath(path), path)
    if len(distinct_paths) < len(paths):
        log.warning("A dataset is given more than once, and is used once.")
    datasets = [read_dataset(path, allow_background=len(distinct_paths) > 1) for path in distinct_paths.values()]
    for dataset in datasets:
        if dataset.format == background.FORMAT_NAME:
            log.info("%s has no labels, so its images are background: they must show no class.", dataset.name)
    labeled_datasets = [dataset for dataset in datasets if dataset.problems.errors or not _is_unlabeled(dataset)]
    for dataset in datasets:
        if labeled_datasets and dataset not in labeled_datasets:
            log.warning("%s has no labels yet, and is not used.", dataset.name)
    return labeled_datasets or datasets


def read_valid_dataset(path: Path, only_split: str | None = None, class_map: Sequence[str] = ()) -> Dataset:
    """Call `read_dataset` with `path` and `only_split`, log its warnings, and apply the OLD=NEW `class_map`.

    Raises:
        UserError: If the dataset is unreadable or has an invalid label or image, or `class_map` is invalid.
    """
    dataset = read_dataset(path, only_split)
    dataset.raise_on_errors()
    if dataset.problems.warnings:
        log.warning("%s", format_problem_list(dataset.problems.warnings))
    return apply_class_map([dataset], class_map)[0]


def check_output_outside_dataset(dataset: Dataset, output: Path) -> None:
    """Raise `UserError` if the path `output` could overwrite a file of `dataset`, or later be read as one."""
    for part in dataset.get_parts():
        _check_output_outside_part(part, output)


def _is_unlabeled(dataset: Dataset) -> bool:
    """Return whether `dataset` has neither an object nor a background image, as after `label none`."""
    return all(split.ignored.all() and np.diff(split.box_offsets).all() for split in dataset.splits.values())


def _check_output_outside_part(dataset: Dataset, output: Path) -> None:
    dataset_path = dataset.path.resolve()
    output_path = output.resolve()
    if output_path.suffix.lower() == ".json":
        # The annotations of another split, next to the dataset's own file.
        is_dataset_file = (
            dataset_path.is_file()
            and dataset_path.parent in output_path.parents
            and output_path.is_file()
            and coco.is_coco_file(output_path)
        )
    else:
        is_dataset_file = not dataset.get_image_directories().isdisjoint(output_path.parents)
    if is_dataset_file or dataset_path in (output_path, *output_path.parents):
        raise UserError(f"{output} is in the dataset, which is treated as read-only. Choose a path outside it.")


def _check_entries(annotations: RawAnnotations, policy: PathPolicy) -> None:
    """Check each image's path and box count. This must run before any image is opened."""
    for entry in annotations.iterate_entries():
        if CONTROL_CHARACTER.search(entry.image):
            raise UserError(f"{entry.image} has a control character in its name. Rename it.")
        if len(entry.labels) > MAX_BOXES_IN_IMAGE:
            raise UserError(format_box_limit_error(entry.image, len(entry.labels)))
        policy.check_file(entry.image)
