"""Finds mapped objects that cannot both exist, as when a detector reports a van and also its rear half."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.localization.size_priors import SizePriors, get_prior_sizes
from edgeyolo_core.survey.point_matching import find_nearby_pairs
from edgeyolo_core.survey.records import PASS_GAP_S

# The centers of two objects are at least this fraction of the length or width apart. At 1 their footprints touch.
_MIN_SPACING_FRACTION = 0.65
# A part is shorter than this fraction of both the whole object and their class's size prior.
_MAX_PART_LENGTH_FRACTION = 0.65
# The length of a whole object, as a fraction of that prior.
_WHOLE_LENGTH_FRACTIONS = (0.75, 1.35)
# The center of a part may lie this fraction of the whole object's width outside its footprint.
_PART_MARGIN_FRACTION = 0.45


def find_overlapped_objects(objects: np.ndarray, size_priors: SizePriors) -> np.ndarray:
    """Return the rows of those `objects` that duplicate another one of their class.

    These are the partial objects on a whole one, and otherwise the one with fewer votes of each two whose footprints
    overlap deeply. An object of an earlier run that has not been observed again is in no such pair. `size_priors`
    extends the default ones.
    """
    xy = np.where(objects["view_quality"][:, None] > 0, objects["position"][:, :2], np.nan)
    outer, inner = find_nearby_pairs(xy, xy, objects["size"][:, 0])
    is_candidate = (outer != inner) & (objects["class_name"][outer] == objects["class_name"][inner])
    outer, inner = outer[is_candidate], inner[is_candidate]
    distances_m = _measure_axis_distances(objects, outer, inner)
    footprints_m = objects["size"][outer, :2]

    prior_lengths_m = get_prior_sizes(objects["class_name"][outer].tolist(), size_priors)[:, 0]
    outer_fraction, inner_fraction = objects["size"][[outer, inner], 0] / prior_lengths_m
    is_part = (
        (inner_fraction < _MAX_PART_LENGTH_FRACTION * np.minimum(outer_fraction, 1))
        & (outer_fraction > _WHOLE_LENGTH_FRACTIONS[0])
        & (outer_fraction < _WHOLE_LENGTH_FRACTIONS[1])
        & (distances_m < footprints_m / 2 + _PART_MARGIN_FRACTION * footprints_m[:, 1:]).all(1)
    )
    part_rows = inner[is_part]

    # A part may have more votes than its whole object, as when a tree occludes the rest in most views.
    is_overlap = (distances_m < _MIN_SPACING_FRACTION * footprints_m).all(1)
    is_overlap &= ~np.isin(outer, part_rows) & ~np.isin(inner, part_rows)
    pairs = zip(outer[is_overlap].tolist(), inner[is_overlap].tolist())
    outvoted_rows = [min(pair, key=lambda row: (sum(objects["votes"][row].values()), -row)) for pair in pairs]
    return np.array([*part_rows, *outvoted_rows], int)


def _measure_axis_distances(objects: np.ndarray, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Return the (n, 2) distances of the rows `inner` from the rows `outer`, along the latter's length and width."""
    # The positions of one pass share their pose error, while the means may be over different passes.
    is_same_pass = np.abs(objects["last_s"][inner] - objects["last_s"][outer]) < PASS_GAP_S
    last_offset = objects["last_xy"][inner] - objects["last_xy"][outer]
    mean_offset = objects["position"][inner, :2] - objects["position"][outer, :2]
    offset = np.where(is_same_pass[:, None], last_offset, mean_offset) @ np.array([1, 1j])
    yaw = objects["yaw"][outer]
    # A box in the image fits a footprint and its mirror image about the camera's axes equally well.
    offsets = offset * np.exp(-1j * np.array([yaw, 2 * objects["view_yaw"][outer] - yaw]))
    return np.column_stack([np.abs(offsets.real).max(0), np.abs(offsets.imag).max(0)])
