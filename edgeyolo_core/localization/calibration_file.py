"""Reads camera intrinsics from the YAML file that ROS's camera_calibration writes."""

from __future__ import annotations

import math
import os
from typing import Any

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.common.yaml_io import read_yaml

_FILE_URL_PREFIX = "file://"
# For each CameraInfo field, its YAML key and its element count. None accepts any count.
_MATRIX_FIELDS = {
    "k": ("camera_matrix", 9),
    "r": ("rectification_matrix", 9),
    "p": ("projection_matrix", 12),
    "d": ("distortion_coefficients", None),
}


def read_calibration_fields(path_or_url: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the values of a calibration file by the names of their sensor_msgs/CameraInfo fields.

    `path_or_url` may be a `file://` URL, since that is the form of other drivers' `camera_info_url`.

    Raises:
        UserError: The file is not valid YAML, or a key is missing or malformed.
    """
    path_or_url = os.fspath(path_or_url)
    if path_or_url.startswith(_FILE_URL_PREFIX):
        path_or_url = path_or_url[len(_FILE_URL_PREFIX) :]
    path = expand_user_path(path_or_url)
    document = read_yaml(path)
    # `key` is always the key being parsed, for the error message.
    key = "image_width"
    try:
        values: dict[str, Any] = {"width": _parse_dimension(document[key])}
        key = "image_height"
        values["height"] = _parse_dimension(document[key])
        values["distortion_model"] = str(document.get("distortion_model") or "plumb_bob")
        for field, (key, element_count) in _MATRIX_FIELDS.items():
            values[field] = _parse_matrix(document[key]["data"], element_count)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path}: {key} is missing or malformed. Use a file written by camera_calibration.") from error
    return values


def _parse_matrix(data: Any, element_count: int | None) -> list[float]:
    if not isinstance(data, list) or element_count not in (None, len(data)):
        raise ValueError
    elements = [float(element) for element in data]
    if not all(map(math.isfinite, elements)):
        raise ValueError
    return elements


def _parse_dimension(value: object) -> int:
    pixel_count = int(str(value))
    if not 0 < pixel_count < 1 << 16:
        raise ValueError
    return pixel_count
