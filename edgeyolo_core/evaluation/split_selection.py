"""Selects the images of a dataset on which a model is evaluated."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.datasets.dataset import Dataset, Split
from edgeyolo_core.datasets.origin import is_trained_on
from edgeyolo_core.imaging.image_files import sample_indices_evenly


def select_unseen_split_name(dataset: Dataset, origin: str) -> str:
    """Return the name of the split of `dataset` that the model with this `origin` was not trained on.

    If it is "val", that split may exist only after `Dataset.ensure_validation_split`.
    """
    splits = dataset.splits
    if "val" in splits or ("train" in splits and is_trained_on(origin, dataset)):
        return "val"
    return "test" if "test" in splits else "train"


def subsample_split(split: Split, max_image_count: int) -> Split:
    """Return up to `max_image_count` evenly spaced images of `split`."""
    return split.select_subset(np.isin(np.arange(len(split)), sample_indices_evenly(len(split), max_image_count)))
