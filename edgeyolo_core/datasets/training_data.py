"""Prepares the datasets of a training run: validates them, holds out validation images, and merges them."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Sequence

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.datasets.dataset import GAP_SPLIT, Dataset, TooFewImagesError, format_problem_list
from edgeyolo_core.datasets.holdout import HOLDOUT_VERSION, NAME_HASH_VERSION
from edgeyolo_core.datasets.loader import read_datasets
from edgeyolo_core.datasets.merging import merge_datasets
from edgeyolo_core.datasets.split_leakage import describe_split_leakage

log = logging.getLogger(__name__)


def load_training_dataset(
    paths: Sequence[Path],
    class_map: Sequence[str] = (),
    classes: Sequence[str] = (),
    holdout_version: int = HOLDOUT_VERSION,
) -> Dataset:
    """Return the datasets at `paths` as one, with a train and a val split, and log their warnings.

    Args:
        paths: Dataset directories, data.yaml files or COCO JSON files, and directories of background images.
        class_map: OLD=NEW assignments, which rename and merge classes.
        classes: The class names to keep after `class_map`, or empty for all.
        holdout_version: The algorithm that selects the val images of each dataset that has none.

    Raises:
        UserError: A dataset has errors, the datasets conflict, or a split is missing or has no labeled object.
    """
    datasets = read_datasets(paths)
    for dataset in datasets:
        dataset.raise_on_errors()
    location = " + ".join(map(str, paths))
    if all(split.ignored.all() for dataset in datasets for split in dataset.splits.values()):
        _log_warnings([message for dataset in datasets for message in dataset.problems.warnings])
        raise UserError(
            f"{location} has no boxes. Draw them in CVAT or Label Studio and export as COCO, or let a model draw "
            "them: edgeyolo label owlvit SOURCE --out DIR --prompt CLASS=TEXT"
        )
    if holdout_version == NAME_HASH_VERSION:
        # That version selected the classes before the holdout.
        merged = merge_datasets(datasets, class_map, classes).ensure_validation_split(holdout_version)
    else:
        # The holdout precedes every other step, so that `eval` finds the same images from one dataset alone.
        parts = list(map(hold_out_if_possible, datasets))
        for dataset, part in zip(datasets, parts):
            if part is not dataset:
                log.info("%s", describe_holdout(part))
        merged = merge_datasets(parts, class_map, classes)
    _log_warnings(merged.problems.warnings)
    if "train" not in merged.splits:
        raise UserError(
            f"{location} has no train split, only {' and '.join(merged.splits)}. Set --data to the dataset root."
        )
    if "val" not in merged.splits:
        raise TooFewImagesError(merged.name)
    for name in ("train", "val"):
        if merged.splits[name].ignored.all():
            raise UserError(
                f"The {name} split of {location} has no labeled object. `edgeyolo dataset` shows what was read."
            )
    for warning in list_training_warnings(datasets, merged):
        log.warning("Warning: %s", warning)
    return merged


def hold_out_if_possible(dataset: Dataset) -> Dataset:
    """Return `dataset` with a val split, or unchanged if it is too small, since another dataset may provide one."""
    try:
        return dataset.ensure_validation_split()
    except TooFewImagesError:
        return dataset


def describe_holdout(dataset: Dataset) -> str:
    """Describe the images that `Dataset.ensure_validation_split` held out to create `dataset`."""
    message = f"{dataset.name} has no validation split, so {len(dataset.splits['val'])} images are held out."
    if gap := dataset.splits.get(GAP_SPLIT):
        message += f" {len(gap)} adjacent frame(s) are not used."
    return message


def list_training_warnings(datasets: Sequence[Dataset], merged: Dataset) -> list[str]:
    """Return the warnings about training on `merged`, the result of merging `datasets` as they were read."""
    warnings = list(filter(None, map(describe_split_leakage, datasets)))
    train = merged.splits.get("train")
    # An image with an ignored region is no background: it may show an object.
    if train and len(np.unique(train.box_image_indices[~train.is_unlabeled_class])) == len(train):
        warnings.append(
            f"{merged.name} has no background images, so the model may detect objects in scenes without any. Add "
            "--data DIR, a directory of images that show none of the classes, about a tenth of the training images."
        )
    return warnings


def _log_warnings(warnings: Sequence[str]) -> None:
    if warnings:
        log.warning("%s", format_problem_list(warnings))
