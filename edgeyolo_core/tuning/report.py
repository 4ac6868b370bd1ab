"""The trials of a search, as a text table and as an SVG plot of AP against latency."""

from __future__ import annotations

import math
from itertools import count, cycle
from typing import Any, Callable, Sequence
from xml.etree import ElementTree

from edgeyolo_core.datasets.summary import format_table
from edgeyolo_core.tuning.search import Trial

_WIDTH, _HEIGHT = 900, 560
# The edges of the plot area. Trials without an AP are in a row between _AP_BOTTOM and _BOTTOM.
_LEFT, _RIGHT, _TOP, _AP_BOTTOM, _BOTTOM = 70, 860, 80, 460, 500
_FONT_SIZE = 12
_CHARACTER_WIDTH = 7
_MAX_TICK_INTERVALS = 8
# Okabe and Ito's palette, for color-blind readers.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def format_trial_table(trials: Sequence[Trial], selected: Trial | None) -> str:
    """Return a table of `trials` by latency that marks `selected`, followed by the distinct errors."""
    rows: list[Sequence[object]] = [["Backend", "Precision", "Input size", "Tile", "Latency, ms", "Hz", "AP", ""]]
    for trial in sorted((trial for trial in trials if not trial.error), key=lambda trial: trial.latency_ms):
        status = "selected" if trial is selected else "" if trial.holds_rate else "too slow"
        ap_text = "-" if trial.ap is None else f"{trial.ap:.1f}"
        settings = [value or "-" for value in trial.candidate.settings.values()]
        rows.append([*settings, f"{trial.latency_ms:.1f}", f"{trial.rate_hz:.1f}", ap_text, status])
    errors = {trial.error: trial.candidate for trial in reversed(trials) if trial.error}
    return "\n".join([format_table(rows), *(f"{candidate} failed: {error}" for error, candidate in errors.items())])


def draw_trial_plot(trials: Sequence[Trial], selected: Trial, title: str) -> str:
    """Return an SVG document with `title` that plots AP against latency for `trials`, and circles `selected`."""
    trials = sorted((trial for trial in trials if not trial.error), key=lambda trial: trial.candidate.layout)
    plot = _Plot(title, [trial.latency_ms for trial in trials], [trial.ap for trial in trials if trial.ap is not None])
    series: dict[str, list[Trial]] = {}
    for trial in trials:
        candidate = trial.candidate
        name = f"{candidate.backend} {candidate.precision}{', tiled' if candidate.layout.tile else ''}"
        series.setdefault(name, []).append(trial)
    for (name, members), color in zip(sorted(series.items()), cycle(_COLORS)):
        plot.add_legend_entry(name, color)
        line_points = ["{:.1f},{:.1f}".format(*plot.locate_trial(trial)) for trial in members if trial.ap is not None]
        plot.add_element("polyline", points=" ".join(line_points), fill="none", stroke=color)
        for trial in members:
            x, y = plot.locate_trial(trial)
            plot.add_element("circle", cx=x, cy=y, r=4, stroke=color, fill=color if trial.holds_rate else "white")
            if trial is selected:
                plot.add_element("circle", cx=x, cy=y, r=9, stroke="black", stroke_width=2, fill="none")
            layout = trial.candidate.layout
            plot.add_label(f"tile {layout.tile}" if layout.tile else layout.input_size, x, y, color)
    return ElementTree.tostring(plot.root, "unicode") + "\n"


class _Plot:
    """An SVG document with `title`, and axes that span `latencies_ms` and `aps`."""

    def __init__(self, title: str, latencies_ms: list[float], aps: list[float]) -> None:
        attributes = {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": str(_FONT_SIZE)}
        self.root = ElementTree.Element("svg", attributes, width=str(_WIDTH), height=str(_HEIGHT))
        self._legend_x = _LEFT
        self._label_boxes: list[tuple[float, float, float]] = []
        self.add_element("rect", width=_WIDTH, height=_HEIGHT, fill="white")
        self.add_element("text", title, x=_LEFT, y=28, font_size=16)
        x_ticks, self._to_x = _create_axis(0, max(latencies_ms) * 1.05, _LEFT, _RIGHT)
        y_ticks, self._to_y = _create_axis(max(0, min(aps) - 0.5), max(aps) + 0.5, _AP_BOTTOM, _TOP)
        for tick in x_ticks:
            x = self._to_x(tick)
            self.add_element("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, stroke="#ddd")
            self.add_element("text", f"{tick:g}", x=x, y=_BOTTOM + 18, text_anchor="middle")
        for text, y in [*((f"{tick:g}", self._to_y(tick)) for tick in y_ticks), ("no AP", _BOTTOM)]:
            self.add_element("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke="#ddd")
            self.add_element("text", text, x=_LEFT - 8, y=y + 4, text_anchor="end")
        self.add_element("text", "AP", x=16, y=(_TOP + _AP_BOTTOM) / 2)
        caption = "Latency, ms. Hollow points are too slow, and the circled point is selected."
        self.add_element("text", caption, x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 44, text_anchor="middle")

    def locate_trial(self, trial: Trial) -> tuple[float, float]:
        """Return the pixel coordinates of `trial`."""
        return self._to_x(trial.latency_ms), _BOTTOM if trial.ap is None else self._to_y(trial.ap)

    def add_element(self, tag: str, text: str = "", **attributes: Any) -> None:
        """Append the element `tag` with `text`. An underscore in the name of one of `attributes` is a hyphen."""
        values = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(self.root, tag, values).text = text

    def add_legend_entry(self, name: str, color: str) -> None:
        """Append `name` in `color` to the legend."""
        self.add_element("circle", cx=self._legend_x + 4, cy=52, r=4, fill=color)
        self.add_element("text", name, x=self._legend_x + 14, y=56)
        self._legend_x += len(name) * _CHARACTER_WIDTH + 20

    def add_label(self, text: str, x: float, y: float, color: str) -> None:
        """Write `text` in `color` above the point (`x`, `y`), at the nearest position that overlaps no label."""
        half_width = len(text) * _CHARACTER_WIDTH / 2 + 2
        center_xs = (max(x - half_width, _LEFT + half_width), min(x + half_width, _WIDTH - half_width))
        positions = ((center_x, label_y) for label_y in count(y - _FONT_SIZE, -2) for center_x in center_xs)
        x, y = next(
            (label_x, label_y)
            for label_x, label_y in positions
            if not any(
                abs(label_x - other_x) < half_width + other_half_width and abs(label_y - other_y) < _FONT_SIZE
                for other_x, other_y, other_half_width in self._label_boxes
            )
        )
        self._label_boxes.append((x, y, half_width))
        self.add_element("text", text, x=x, y=y, fill=color, text_anchor="middle")


def _create_axis(low: float, high: float, start_px: int, end_px: int) -> tuple[list[float], Callable[[float], float]]:
    """Return round ticks that span `low` to `high`, and the function that maps them to `start_px` to `end_px`."""
    min_step = (high - low) / _MAX_TICK_INTERVALS
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
    ticks = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return ticks, lambda value: round(start_px + (end_px - start_px) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)
