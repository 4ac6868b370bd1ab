"""Converts mapped objects to and from GeoJSON features (RFC 7946)."""

from __future__ import annotations

import math
from datetime import datetime, timezone
from typing import Any

import numpy as np

from edgeyolo_core.common.text_io import INVALID_CHARACTER, normalize_unicode
from edgeyolo_core.survey.records import RECORD_DTYPE

# The semi-axes of the 95% ellipse of a two-dimensional Gaussian, in standard deviations.
_ELLIPSE_STD_COUNT = math.sqrt(-2 * math.log(0.05))
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
_SIZE_KEYS = ("length_m", "width_m", "height_m")
_ELLIPSE_KEYS = ("error_major_m", "error_minor_m", "error_azimuth_deg")
# A loaded object has the weight and evidence of a typical pass.
_LOADED_EVIDENCE_S = 5.0
_LOADED_NOISE_STD_M = 0.3
# This is subtracted from a loaded object's `last_s`, since a simulated clock repeats its stamps after a restart.
_LOADED_AGE_S = 1e10


def compute_error_ellipse(covariance: np.ndarray) -> tuple[float, float, float]:
    """Return the 95% ellipse of the 2x2 `covariance`: its semi-axes, and the major one's degrees clockwise from y."""
    (xx, xy), (_, yy) = covariance.tolist()
    mean, radius = (xx + yy) / 2, math.hypot((xx - yy) / 2, xy)
    major, minor = (_ELLIPSE_STD_COUNT * math.sqrt(max(mean + sign * radius, 0)) for sign in (1, -1))
    return major, minor, math.degrees(math.atan2(2 * xy, yy - xx)) / 2 % 180


def create_properties(record: np.void) -> dict[str, Any]:
    """Return the JSON-serializable attributes of the mapped object `record`, apart from its position."""
    votes = record["votes"]
    covariance = record["east_north_covariance"] if record["geodetic_weight"] else record["covariance"][:2, :2]
    lengths = (*record["size"].tolist(), *compute_error_ellipse(covariance))
    return {
        "id": int(record["id"]),
        "class": record["class_name"],
        "score": round(compute_score(record), 3),
        "observations": int(record["count"]),
        "first_seen": datetime.fromtimestamp(record["first_s"], timezone.utc).strftime(_TIME_FORMAT),
        "last_seen": datetime.fromtimestamp(record["last_s"], timezone.utc).strftime(_TIME_FORMAT),
        **{key: round(value, 2) for key, value in zip(_SIZE_KEYS + _ELLIPSE_KEYS, lengths)},
        "votes": {name: round(votes[name], 2) for name in sorted(votes, key=votes.get, reverse=True)},
    }


def compute_score(record: np.void) -> float:
    """Return the mean confidence in the class of `record`. An observation of another class counts as 0."""
    return record["votes"][record["class_name"]] / int(record["count"])


def get_coordinates(record: np.void) -> list[float]:
    """Return the longitude, latitude and any altitude of `record`, or an empty list without a geodetic position."""
    if not record["geodetic_weight"]:
        return []
    latitude, longitude, altitude = record["geodetic"].tolist()
    return [round(longitude, 8), round(latitude, 8), *([round(altitude, 2)] if math.isfinite(altitude) else [])]


def parse_feature(feature: Any) -> np.ndarray:
    """Return the object that the GeoJSON `feature` stores, as an array of one record without a world position.

    Raises:
        ValueError: A member is missing or invalid. The message names it.
    """
    geometry, properties = (_get_member(feature, key, dict) for key in ("geometry", "properties"))
    coordinates = _get_member(geometry, "coordinates", list)
    if geometry.get("type") != "Point" or len(coordinates) not in (2, 3):
        raise ValueError("its geometry is not a Point")
    position = dict(zip(("longitude", "latitude", "altitude"), coordinates))
    record = np.zeros(1, RECORD_DTYPE)
    record["geodetic"] = (
        _get_number(position, "latitude", -90, 90),
        _get_number(position, "longitude", -180, 180),
        _get_number(position, "altitude", -1e6, 1e6) if "altitude" in position else math.nan,
    )
    record["id"] = _get_number(properties, "id", 1, 2**31)
    record["count"] = count = _get_number(properties, "observations", 1, 2**53)
    class_name, votes = _get_member(properties, "class", str), _get_member(properties, "votes", dict)
    if INVALID_CHARACTER.search("".join([class_name, *votes])):
        raise ValueError("a class name has a NUL character or a lone surrogate")
    class_name = normalize_unicode(class_name)
    votes = {normalize_unicode(name): _get_number(votes, name, 0, 2**53) for name in votes}
    if votes.get(class_name, -1) < max(votes.values(), default=0):
        # The user has corrected the class.
        votes = {class_name: count}
    record["class_name"], record["votes"] = [class_name], [votes]
    record["first_s"] = _get_time_s(properties, "first_seen")
    record["last_s"] = _get_time_s(properties, "last_seen") - _LOADED_AGE_S
    record["size"] = length, width, _ = [_get_number(properties, key, 0, 1e6) for key in _SIZE_KEYS]
    record["extent_m"] = max(math.sqrt(length * width), 0.01)

    major, minor, azimuth_deg = (_get_number(properties, key, 0, 1e7) for key in _ELLIPSE_KEYS)
    east, north = math.sin(math.radians(azimuth_deg)), math.cos(math.radians(azimuth_deg))
    axes = np.array([[east, -north], [north, east]]) * np.maximum([major, minor], 0.01) / _ELLIPSE_STD_COUNT
    record["east_north_covariance"] = axes @ axes.T
    # The rotation of the next world frame is unknown, so the major axis applies in all directions.
    variance = np.square(axes[:, 0]).sum()
    record["covariance"], record["pose_covariance"] = variance * np.eye(3), variance * np.eye(2)
    record["noise_covariance"] = _LOADED_NOISE_STD_M**2 * np.eye(2)
    record["evidence_s"] = _LOADED_EVIDENCE_S
    record["weight"] = record["geodetic_weight"] = _LOADED_EVIDENCE_S / np.square(axes).sum()
    record["position"] = record["last_xy"] = math.nan
    return record


def _get_member(parent: Any, key: str, expected_type: Any) -> Any:
    value = parent.get(key) if isinstance(parent, dict) else None
    if not isinstance(value, expected_type):
        raise ValueError(f"it has no {key!r}" if value is None else f"its {key!r} is {value!r:.60}, of the wrong type")
    return value


def _get_number(parent: Any, key: str, low: float, high: float) -> float:
    value = _get_member(parent, key, (int, float))
    if not low <= value <= high:
        raise ValueError(f"its {key!r} is {value}, but must be from {low:g} to {high:g}")
    return float(value)


def _get_time_s(properties: Any, key: str) -> float:
    text = _get_member(properties, key, str)
    try:
        return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    except ValueError:
        raise ValueError(f"its {key!r} is {text!r:.60}, but must be a time such as 2027-01-31T12:00:00Z") from None
