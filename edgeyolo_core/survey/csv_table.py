"""Writes the mapped objects as a table for spreadsheets."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Mapping

import numpy as np

from edgeyolo_core.common.atomic_write import write_atomically
from edgeyolo_core.survey.features import create_properties, get_coordinates

_COLUMNS = (
    *("id", "class", "score", "latitude", "longitude", "altitude_m", "x_m", "y_m", "z_m"),
    *("error_major_m", "error_minor_m", "error_azimuth_deg", "length_m", "width_m", "height_m"),
    *("observations", "first_seen", "last_seen", "crop"),
)


def write_csv(path: Path, objects: np.ndarray, crop_paths: Mapping[int, str]) -> None:
    """Write a row to `path` for each of `objects`, with its entry of `crop_paths`. Raise `UserError` on failure."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore")
    writer.writeheader()
    for record in objects:
        row = create_properties(record)
        row.update(zip(("longitude", "latitude", "altitude_m"), get_coordinates(record)))
        row.update(zip(("x_m", "y_m", "z_m"), record["position"].round(2).tolist()))
        writer.writerow({**row, "class": _mark_as_text(row["class"]), "crop": crop_paths.get(row["id"])})
    # Excel reads a file without a byte-order mark in the system's code page.
    write_atomically(path, text.getvalue().encode("utf-8-sig"))


def _mark_as_text(name: str) -> str:
    """Prefix `name` with an apostrophe unless it starts with a letter, so that it is no formula, number or date."""
    return name if name[:1].isalpha() else f"'{name}"
