"""Plots the flight path and the mapped objects, from above."""

from __future__ import annotations

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

from edgeyolo_core.common.atomic_write import replace_atomically, translate_write_errors
from edgeyolo_core.survey.features import compute_error_ellipse

_MAX_LABELED_OBJECTS = 200
_MAX_LEGEND_CLASSES = 20
_MAX_NAME_LENGTH = 30
_COLOR_COUNT = 10
_MARKERS = "osD^v"


def write_flight_plot(path: Path, objects: np.ndarray, camera_positions: np.ndarray, title: str) -> None:
    """Write a plot with `title` to `path`: the (n, 3) `camera_positions`, and `objects` with their 95% ellipses.

    The axes are those of the world frame.
    """
    figure = Figure(figsize=(12, 8), dpi=130, constrained_layout=True)
    axes = figure.subplots()
    x, y = camera_positions.T[:2]
    handles = [*axes.plot(x, y, color="0.55", linewidth=1), *axes.plot(x[0], y[0], "k*", markersize=12)]
    labels = ["flight path", "start"]
    for index, (name, count) in enumerate(Counter(objects["class_name"]).most_common()):
        members = objects[objects["class_name"] == name]
        color, marker = f"C{index % _COLOR_COUNT}", _MARKERS[index // _COLOR_COUNT % len(_MARKERS)]
        points = axes.plot(*members["position"].T[:2], marker, markersize=4, color=color)
        if index < _MAX_LEGEND_CLASSES:
            handles += points
            labels.append(f"{count} {_escape_math(name[:_MAX_NAME_LENGTH])}")
        for record in members if len(objects) <= _MAX_LABELED_OBJECTS else ():
            xy = record["position"][:2]
            major, minor, azimuth_deg = compute_error_ellipse(_get_world_covariance(record))
            axes.add_patch(Ellipse(xy, 2 * minor, 2 * major, angle=-azimuth_deg, color=color, alpha=0.15, linewidth=0))
            axes.annotate(str(record["id"]), xy, (3, 3), textcoords="offset points", fontsize=8)
    axes.set(xlabel="x (m)", ylabel="y (m)", title=_escape_math(title))
    axes.set_aspect("equal", "datalim")
    axes.grid(alpha=0.25)
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    with replace_atomically(path) as temporary_path, translate_write_errors(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(temporary_path)


def _get_world_covariance(record: np.void) -> np.ndarray:
    """Return the horizontal covariance of `record` in the world frame's axes, with any GPS error as isotropic."""
    covariance = record["covariance"][:2, :2]
    return covariance + max(np.trace(record["east_north_covariance"] - covariance) / 2, 0) * np.eye(2)


def _escape_math(text: str) -> str:
    return text.replace("$", r"\$")
