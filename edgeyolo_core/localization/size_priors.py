"""The typical length, width and height of each object class."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, Mapping, Sequence, Tuple

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import Constraint

# Pairs of a casefolded class name and its length, width and height.
SizePriors = Tuple[Tuple[str, Tuple[float, ...]], ...]

_MIN_SIZE_M = 0.001
_MAX_SIZE_M = 1000.0
_UNKNOWN_SIZE = (np.nan,) * 3
# The ground classes of COCO, VOC and VisDrone, in meters.
DEFAULT_SIZES_M = {
    **dict.fromkeys(("person", "pedestrian", "people"), (0.3, 0.45, 1.7)),
    "bicycle": (1.75, 0.55, 1.1),
    **dict.fromkeys(("motorcycle", "motorbike", "motor"), (2.0, 0.8, 1.3)),
    **dict.fromkeys(("tricycle", "awning-tricycle"), (2.7, 1.2, 1.6)),
    "car": (4.5, 1.8, 1.5),
    "van": (5.1, 1.95, 2.1),
    "truck": (7.0, 2.4, 2.9),
    "bus": (11.5, 2.55, 3.2),
    "cow": (2.3, 0.75, 1.45),
    "horse": (2.4, 0.65, 1.9),
    "sheep": (1.2, 0.5, 0.85),
}


def _parse_size_prior(item: Any) -> tuple[str, tuple[float, ...]]:
    with suppress(TypeError, ValueError):
        name, size = item.rsplit("=", 1) if isinstance(item, str) else item
        sides_m = tuple(map(float, re.split("[xX\u00d7]", size) if isinstance(size, str) else size))
        name = str(name).strip().casefold()
        if name and len(sides_m) == 3 and all(_MIN_SIZE_M <= side_m <= _MAX_SIZE_M for side_m in sides_m):
            return name, sides_m
    raise UserError(
        f"size_priors contains {item!r}, but each item must be NAME=LENGTHxWIDTHxHEIGHT in meters from "
        f"{_MIN_SIZE_M:g} to {_MAX_SIZE_M:g}, such as tractor=4.2x2.3x2.8."
    )


def _normalize_size_priors(value: Any) -> SizePriors:
    items = value.items() if isinstance(value, Mapping) else [value] if isinstance(value, str) else value
    sizes_by_name: dict[str, tuple[float, ...]] = {}
    # ROS cannot infer the type of an empty list, so users write [""].
    for name, size in (_parse_size_prior(item) for item in items if item != ""):
        if sizes_by_name.setdefault(name, size) != size:
            raise UserError(f"size_priors sets {name!r} twice. Remove one of the items.")
    return tuple(sizes_by_name.items())


SIZE_PRIORS = Constraint(
    'a list of NAME=LENGTHxWIDTHxHEIGHT in meters, such as ["tractor=4.2x2.3x2.8"]',
    lambda value: hasattr(value, "__iter__"),
    _normalize_size_priors,
)


def get_prior_sizes(class_names: Sequence[str], overrides: SizePriors) -> np.ndarray:
    """Return the (n, 3) sizes of `class_names` from `overrides` or the defaults, ignoring case. NaN is unknown."""
    sizes_m = {**DEFAULT_SIZES_M, **dict(overrides)}
    return np.reshape([sizes_m.get(name.casefold(), _UNKNOWN_SIZE) for name in class_names], (-1, 3))
