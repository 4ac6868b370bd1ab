"""The map file: a GeoJSON FeatureCollection with one Point for each object."""

from __future__ import annotations

import json
from pathlib import Path
from typing import IO, Any, Mapping

import numpy as np

from edgeyolo_core.common.atomic_write import check_writable, translate_write_errors, write_atomically
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.file_lock import acquire_file_lock
from edgeyolo_core.common.text_io import read_text
from edgeyolo_core.survey.features import create_properties, get_coordinates, parse_feature
from edgeyolo_core.survey.records import RECORD_DTYPE

MAX_MAP_BYTES = 200_000_000
_VERSION_KEY = "edgeyolo_map_version"
_VERSION = 1
_HINT = "Correct it, or give the name of a new file."


class MapFile:
    """Reads the map at `path`, if there is one, and replaces it atomically with later states.

    Members that a user added are kept, and so is the whole feature of an object that has not been observed again.

    Attributes:
        earlier_objects: The records in the file when it was opened.

    Raises:
        UserError: `path` is not a map of this or an earlier version.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members = _read_collection(path)
        self._earlier_features: dict[int, dict[str, Any]] = {}
        records = [np.zeros(0, RECORD_DTYPE)]
        for number, feature in enumerate(self._members.pop("features"), 1):
            try:
                records.append(parse_feature(feature))
            except ValueError as error:
                raise UserError(f"{path}: feature {number} is not a mapped object: {error}. {_HINT}") from error
            object_id = records[-1]["id"].item()
            if self._earlier_features.setdefault(object_id, feature) is not feature:
                raise UserError(f"{path}: feature {number} repeats the id {object_id}. {_HINT}")
            feature.pop("bbox", None)
        self.earlier_objects = np.concatenate(records, dtype=RECORD_DTYPE)
        # Each feature's JSON, by id, observation count and latitude. Most objects do not change between two writes.
        keys = _list_keys(self.earlier_objects)
        self._earlier_lines = dict(zip(keys, map(_format_json, self._earlier_features.values())))
        self._lines: dict[tuple[int, int, float], str] = {}
        self._written_content = b""

    def write_objects(self, objects: np.ndarray, crop_paths: Mapping[int, str] | None = None) -> None:
        """Write those of `objects` that have a geodetic position. `crop_paths` gives the `crop` property by id.

        Raises:
            UserError: The file cannot be written.
        """
        objects = objects[objects["geodetic_weight"] > 0]
        self._lines = {
            key: self._earlier_lines.get(key) or self._lines.get(key) or self._format_feature(record, crop_paths or {})
            for key, record in zip(_list_keys(objects), objects)
        }
        features = ",\n".join(self._lines.values())
        content = f'{_format_json(self._members)[:-1]}, "features": [\n{features}\n]}}\n'.encode()
        if content != self._written_content or not self.path.exists():
            write_atomically(self.path, content)
            self._written_content = content

    def _format_feature(self, record: np.void, crop_paths: Mapping[int, str]) -> str:
        earlier = self._earlier_features.get(record["id"], {})
        properties = {**earlier.get("properties", {}), **create_properties(record)}
        if record["id"] in crop_paths:
            properties["crop"] = crop_paths[record["id"]]
        geometry = {"type": "Point", "coordinates": get_coordinates(record)}
        return _format_json({**earlier, "type": "Feature", "geometry": geometry, "properties": properties})


def lock_map_file(path: Path) -> IO[bytes]:
    """Return an open file that reserves the map `path` for this process, until it is closed.

    Raises:
        UserError: `path` cannot be written, or another process has reserved it.
    """
    check_writable(path)
    # The map itself cannot hold the lock, since each write replaces it.
    lock_path = path.resolve().with_name(f".{path.resolve().name}.lock")
    with translate_write_errors(path):
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock_file = lock_path.open("ab")
    if not acquire_file_lock(lock_file):
        lock_file.close()
        raise UserError(f"Another locator is writing {path}. Give each one its own map_file.")
    return lock_file


def _read_collection(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_MAP_BYTES) if path.is_file() else ""
    try:
        collection = json.loads(text) if text.strip() else {"type": "FeatureCollection", "features": []}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. {_HINT}") from error
    if not (isinstance(collection, dict) and isinstance(collection.get("features"), list)):
        raise UserError(f"{path} is not a GeoJSON FeatureCollection. {_HINT}")
    # A GIS program drops the version when it exports the map.
    if (version := collection.setdefault(_VERSION_KEY, _VERSION)) not in (_VERSION, str(_VERSION)):
        raise UserError(
            f"{path} is a map of version {version!r:.20}, but this release reads version {_VERSION}. "
            "Upgrade edgeyolo_ros, or give the name of a new file."
        )
    # New objects would lie outside it.
    collection.pop("bbox", None)
    return collection


def _list_keys(objects: np.ndarray) -> list[tuple[int, int, float]]:
    return list(zip(objects["id"].tolist(), objects["count"].tolist(), objects["geodetic"][:, 0].tolist()))


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
