"""A trained model's `origin` text, which records its datasets and how their validation images were held out."""

from __future__ import annotations

import re

from edgeyolo_core.datasets.dataset import Dataset
from edgeyolo_core.datasets.holdout import HOLDOUT_VERSION, NAME_HASH_VERSION

_NAME_HASH_ORIGIN = re.compile(r" \(data [0-9a-f]{12}\)$")


def format_origin(network_name: str, dataset: Dataset, holdout_version: int = HOLDOUT_VERSION) -> str:
    """Return the `origin` of the network `network_name`, trained on `dataset` with that `holdout_version`."""
    suffix = "" if holdout_version == NAME_HASH_VERSION else f", holdout {holdout_version}"
    parts = (f"on {part.name} (data {part.compute_identifier()}{suffix})" for part in dataset.get_parts())
    return f"{network_name} trained {' and '.join(parts)}"


def is_trained_on(origin: str, dataset: Dataset) -> bool:
    """Return whether a model's `origin` names `dataset`, in which case only the held-out images are unseen."""
    return f" on {dataset.name} (data " in origin or dataset.compute_identifier() in origin


def parse_holdout_version(origin: str) -> int:
    """Return the holdout version with which the model with this `origin` was trained."""
    return NAME_HASH_VERSION if _NAME_HASH_ORIGIN.search(origin) else HOLDOUT_VERSION


def get_holdout_version(origin: str, dataset: Dataset) -> int:
    """Return the holdout version that selects images of `dataset` that the model with this `origin` has not seen."""
    return parse_holdout_version(origin) if is_trained_on(origin, dataset) else HOLDOUT_VERSION
