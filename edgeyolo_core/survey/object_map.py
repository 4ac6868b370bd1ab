"""A map of stationary objects in the world frame, fused over frames and over repeated passes.

A tracklet is matched to the map again every second, together with its neighbors, and merged into it only when it ends.
So the first car of a row is identified once the pattern of the whole row is known.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from edgeyolo_core.common.settings import STRING, Settings, define_setting, require_integer
from edgeyolo_core.localization.georeference import Georeference
from edgeyolo_core.localization.sample_buffer import is_backward_jump
from edgeyolo_core.localization.size_priors import SizePriors
from edgeyolo_core.survey.overlaps import find_overlapped_objects
from edgeyolo_core.survey.point_matching import GATE, compute_squared_mahalanobis, match_pairs
from edgeyolo_core.survey.records import (
    PASS_GAP_S,
    RECORD_DTYPE,
    LocatedFrame,
    find_candidate_pairs,
    find_visible_records,
    merge_records,
)
from edgeyolo_core.survey.tracklets import MISS_WEIGHT, find_ended_tracklets, update_tracklets

_UPDATE_PERIOD_S = 1.0
# The evidence of one frame is its interval up to this limit, so that confirmation takes at least three frames.
_MAX_FRAME_EVIDENCE_S = 0.3
_CONFIRMATION_EVIDENCE_S = 0.85
# With MISS_WEIGHT, an object is removed after 7 to 30 s in view without a detection.
_REMOVAL_EVIDENCE_S = -2.0
_MAX_EVIDENCE_S = 10.0
# A longer interval between two frames ends all tracklets.
_MAX_FRAME_GAP_S = 10.0


@dataclass(frozen=True)
class MapSettings(Settings):
    """Parameters of the object map."""

    map_file: str = define_setting(
        "", STRING, "GeoJSON file for the mapped objects. An existing map is loaded and extended."
    )
    max_objects: int = define_setting(
        10_000, require_integer(1, 100_000), "Capacity of the map. A full map keeps its objects and adds no more."
    )


class ObjectMap:
    """Fuses located frames into at most `max_objects` records of `RECORD_DTYPE`.

    Args:
        max_objects: The capacity.
        earlier_objects: The records of an earlier run. Their world positions are NaN until there is a georeference.
        size_priors: The locator's setting, which identifies the boxes on part of an object.

    Attributes:
        objects: The current map, in ascending order of id. Each update replaces the array, and never modifies it.
        is_full: Whether an object has been rejected for lack of capacity.
    """

    def __init__(
        self, max_objects: int, earlier_objects: np.ndarray | None = None, size_priors: SizePriors = ()
    ) -> None:
        self._size_priors = size_priors
        self._max_objects = max_objects
        self._tracklets = np.zeros(0, RECORD_DTYPE)
        self._committed = self._tracklets.copy() if earlier_objects is None else earlier_objects.copy()
        self._next_id = int(self._committed["id"].max(initial=0)) + 1
        self._frame_time_s = self._update_time_s = -math.inf
        self._frame_id = ""
        self._is_heading_assumed = False
        self.objects = self._committed.copy()
        self.is_full = False

    def add_frame(self, frame: LocatedFrame, frame_id: str) -> None:
        """Add `frame`, whose positions are in the world frame `frame_id`. `objects` is updated once a second."""
        interval_s = frame.time_s - self._frame_time_s
        is_new_frame_id = frame_id != self._frame_id
        if is_new_frame_id or interval_s > _MAX_FRAME_GAP_S or is_backward_jump(self._frame_time_s, frame.time_s):
            self.end_tracklets()
            self._update_time_s = -math.inf
            interval_s = math.inf
        if interval_s <= 0:
            return
        if is_new_frame_id:
            # Only a geodetic position is valid in another frame.
            self._committed = self._committed[self._committed["geodetic_weight"] > 0]
            self._committed["position"] = self._committed["last_xy"] = np.nan
            self._is_heading_assumed = False
        if georeference := frame.ground.georeference:
            if self._is_heading_assumed and georeference.heading_std_rad:
                _correct_geodetic_positions(self._committed, georeference)
                _correct_geodetic_positions(self._tracklets, georeference)
            self._is_heading_assumed = not georeference.heading_std_rad
        self._frame_id, self._frame_time_s = frame_id, frame.time_s
        duration_s = min(interval_s, _MAX_FRAME_EVIDENCE_S)
        self._tracklets = update_tracklets(self._tracklets, frame, duration_s)
        elapsed_s = frame.time_s - self._update_time_s
        if elapsed_s < _UPDATE_PERIOD_S:
            return
        self._update_time_s = frame.time_s
        if georeference:
            _reproject_records(self._committed, georeference)
            _reproject_records(self._tracklets, georeference)
        self._commit_tracklets(find_ended_tracklets(self._tracklets, frame.time_s))
        matched_rows = self._update_objects()
        is_missed = find_visible_records(self._committed, frame)
        is_missed[matched_rows] = False
        if not georeference:
            # The pose may have jumped with the fix, and then these objects are not where the camera expects them.
            is_missed &= self._committed["geodetic_weight"] == 0
        self._committed["evidence_s"][is_missed] -= MISS_WEIGHT * min(elapsed_s, 2 * _UPDATE_PERIOD_S)
        self._committed = self._committed[self._committed["evidence_s"] > _REMOVAL_EVIDENCE_S]

    def end_tracklets(self) -> None:
        """Merge all tracklets into the map and update `objects`, as at the end of a flight."""
        self._commit_tracklets(np.ones(len(self._tracklets), bool))
        self._update_objects()

    def _commit_tracklets(self, is_ended: np.ndarray) -> None:
        if is_ended.any():
            self._committed, _ = self._merge_tracklets(is_ended)
            self._committed["evidence_s"] = np.minimum(self._committed["evidence_s"], _MAX_EVIDENCE_S)
            self._tracklets = self._tracklets[~is_ended]

    def _update_objects(self) -> np.ndarray:
        """Set `objects` to the committed ones merged with all tracklets. Return the committed rows that matched."""
        objects, matched_rows = self._merge_tracklets(np.ones(len(self._tracklets), bool))
        # An overlapped object stays committed, since later passes may reverse the votes.
        objects = np.delete(objects, find_overlapped_objects(objects, self._size_priors))
        self.objects = objects[np.argsort(objects["id"])]
        return matched_rows

    def _merge_tracklets(self, is_selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the committed objects merged with the selected tracklets, and the committed rows that matched.

        All stationary tracklets take part in the matching. A confirmed one without a match becomes a new object.
        """
        passes = self._tracklets.copy()
        passes["last_xy"] = passes["position"][:, :2]
        stationary_rows = np.flatnonzero(passes["evidence_s"] > 0)
        object_rows, pass_rows = _match_passes(self._committed, passes[stationary_rows])
        pass_rows = stationary_rows[pass_rows]
        is_new = is_selected & (passes["evidence_s"] >= _CONFIRMATION_EVIDENCE_S)
        is_new[pass_rows] = False
        new_rows = np.flatnonzero(is_new)
        capacity = max(self._max_objects - len(self._committed), 0)
        self.is_full |= len(new_rows) > capacity
        new_rows = new_rows[:capacity]
        unnumbered_rows = new_rows[passes["id"][new_rows] == 0]
        ids = self._next_id + np.arange(len(unnumbered_rows))
        passes["id"][unnumbered_rows] = self._tracklets["id"][unnumbered_rows] = ids
        self._next_id += len(ids)

        objects = np.concatenate([self._committed, passes[new_rows]])
        merged_rows = object_rows[is_selected[pass_rows]]
        objects[merged_rows] = merge_records(objects[merged_rows], passes[pass_rows[is_selected[pass_rows]]])
        return objects, object_rows


def _match_passes(objects: np.ndarray, passes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `objects` and `passes` that match, with one common offset for each earlier pass."""
    pairs = find_candidate_pairs(objects, passes)
    last_s, first_s = objects["last_s"][pairs.source], passes["first_s"][pairs.target]
    # Two records that were detected during the same time share their pose error, so no offset can separate them.
    is_concurrent = (first_s <= last_s) & (objects["first_s"][pairs.source] <= passes["last_s"][pairs.target])
    is_coincident = compute_squared_mahalanobis(pairs.difference, pairs.noise_covariance) < GATE / 2
    pairs = pairs.select_rows(~is_concurrent | is_coincident)

    last_s = objects["last_s"][pairs.source]
    times_s = np.unique(last_s)
    pass_indices = np.searchsorted(times_s[np.diff(times_s, prepend=-np.inf) > PASS_GAP_S], last_s, "right")
    groups = [pairs.select_rows(pass_indices == index) for index in np.unique(pass_indices)]
    object_rows = pass_rows = np.zeros(0, int)
    for group, matching in sorted(zip(groups, map(match_pairs, groups)), key=lambda item: -item[1].score):
        if np.isin(matching.target, pass_rows).any():
            matching = match_pairs(group.select_rows(~np.isin(group.target, pass_rows)))
        object_rows, pass_rows = np.append(object_rows, matching.source), np.append(pass_rows, matching.target)
    return object_rows, pass_rows


def _correct_geodetic_positions(records: np.ndarray, georeference: Georeference) -> None:
    """Recompute the geodetic positions from the world ones, after the track has contradicted the assumed heading.

    The objects of an earlier run that have not been observed again do not depend on that heading.
    """
    is_observed = (records["geodetic_weight"] > 0) & (records["view_quality"] > 0)
    rows = np.flatnonzero(is_observed & np.isfinite(records["position"][:, 0]))
    if len(rows):
        position, covariance = records["position"][rows], records["covariance"][rows]
        records["geodetic"][rows] = georeference.convert_to_geodetic(position)
        records["east_north_covariance"][rows] = georeference.convert_covariance(position, covariance)


def _reproject_records(records: np.ndarray, georeference: Georeference) -> None:
    """Recompute the world positions that are unknown, or that disagree with the geodetic ones beyond the pose error.

    They disagree once odometry has drifted, or the autopilot has reset its origin.
    """
    rows = np.flatnonzero(records["geodetic_weight"] > 0)
    if not len(rows):
        return
    position = georeference.convert_from_geodetic(records["geodetic"][rows])
    shift = position[:, :2] - records["position"][rows, :2]
    is_stale = ~(compute_squared_mahalanobis(shift, records["pose_covariance"][rows]) < GATE / 2)
    records["position"][rows[is_stale]] = position[is_stale]
    records["last_xy"][rows[is_stale]] = position[is_stale, :2]
