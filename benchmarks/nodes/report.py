"""Formats benchmark results as text tables and as a plot."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from statistics import median
from typing import Any, Sequence

from edgeyolo_core.datasets.summary import format_table
from metrics import ComparisonResult, PartResult, SubjectMetrics, SummaryMetric

_HEADINGS = ("p50 ms", "p99 ms", "dropped", "saturated Hz", "camera Hz", "CPU ms", "peak MB", "boxes")
# The first prefix that matches a subject's name selects its color.
_COLORS_BY_PREFIX = {"ours, sequential": "C9", "ours": "C0", "Detector": "C0", "echo": "0.7", "bare": "0.4"}


def format_result(result: PartResult) -> str:
    sections = [f"== {result.part}: {result.method}"]
    for comparison in result.contests:
        table = format_table([["", *_HEADINGS], *map(_format_subject_row, comparison.rows)])
        sections.append(f"{comparison.scene}\n{table}")
    sections.append(format_table([_format_summary_row(metric) for metric in result.findings]))
    return "\n\n".join(sections) + "\n"


def _format_summary_row(metric: SummaryMetric) -> list[str]:
    value_range = f"{min(metric.by_round):.2f} to {max(metric.by_round):.2f}" if len(metric.by_round) > 1 else ""
    return [metric.what, f"{metric.value:.2f}", value_range]


def _format_subject_row(row: SubjectMetrics) -> list[str]:
    return [
        row.contender,
        f"{median(row.p50_ms):.2f}",
        f"{row.p99_ms:.1f}",
        f"{row.dropped:.0%}",
        f"{median(row.saturated_hz):.1f}" if row.saturated_hz else "-",
        f"{row.saturating_camera_hz:.0f}" if row.saturating_camera_hz else "-",
        f"{row.cpu_ms:.1f}",
        f"{row.peak_mb:.0f}",
        f"{row.detections:.0f}",
    ]


def render_plot(results: Sequence[PartResult], title: str, suffix: str) -> bytes:
    """Return an image file with two bar charts per comparison, and two line charts per camera of the part `grid`."""
    from matplotlib.figure import Figure

    panels: list[tuple[Any, Any]] = []
    grid_by_camera: dict[str, list[ComparisonResult]] = defaultdict(list)
    for result in results:
        for comparison in result.contests:
            if result.part == "grid":
                grid_by_camera[comparison.scene.camera_description].append(comparison)
            else:
                panels.append((_draw_bar_charts, comparison))
    panels += [(_draw_line_charts, comparisons) for comparisons in grid_by_camera.values()]
    column_count = min(2, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(8 * column_count, 2.5 * row_count + 0.4), layout="constrained")
    figure.suptitle(title, fontsize=10)
    # matplotlib 3.5 cannot label a bar in a subfigure, so all charts are subplots of one grid.
    for index, (draw_charts, content) in enumerate(panels):
        left_axes = figure.add_subplot(row_count, 2 * column_count, 2 * index + 1)
        right_axes = figure.add_subplot(row_count, 2 * column_count, 2 * index + 2)
        draw_charts(left_axes, right_axes, content)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix.lstrip("."), dpi=90)
    return buffer.getvalue()


def _get_color(subject_name: str) -> str:
    return next((color for prefix, color in _COLORS_BY_PREFIX.items() if subject_name.startswith(prefix)), "C1")


def _escape_mathtext(text: str) -> str:
    """Escape the dollar signs that matplotlib parses as a formula. Its parse_math option requires version 3.6."""
    return text.replace("$", r"\$")


def _draw_bar_charts(left: Any, right: Any, comparison: ComparisonResult) -> None:
    left.set_title(_escape_mathtext(str(comparison.scene)), fontsize=9, loc="left")
    right.sharey(left)
    right.tick_params(labelleft=False)
    rows = comparison.rows[::-1]
    names = [_escape_mathtext(row.contender) for row in rows]
    colors = [_get_color(row.contender) for row in rows]
    left.bar_label(left.barh(names, [median(row.p50_ms) for row in rows], color=colors), fmt=" %.1f", fontsize=8)
    left.plot([row.p99_ms for row in rows], [index - 0.3 for index in range(len(rows))], "k|", markersize=5)
    left.set_xlabel("Latency, ms: p50, and p99 as a tick")
    has_throughput = all(row.saturated_hz for row in rows)
    values = [median(row.saturated_hz) if has_throughput else row.cpu_ms for row in rows]
    right.bar_label(right.barh(names, values, color=colors), fmt=" %.1f", fontsize=8)
    right.set_xlabel("Saturated rate, Hz" if has_throughput else "CPU time per result, ms")
    for axes in (left, right):
        axes.margins(x=0.2)


def _draw_line_charts(left: Any, right: Any, comparisons: Sequence[ComparisonResult]) -> None:
    scenario = comparisons[0].scene
    left.set_title(f"{scenario.network}; {scenario.camera_description}", fontsize=9, loc="left")
    object_counts = [str(comparison.scene.objects) for comparison in comparisons]
    subject_names = [row.contender for row in comparisons[0].rows]
    all_rows = [row for comparison in comparisons for row in comparison.rows]
    for axes, field_name, label in ((left, "p50_ms", "p50, ms"), (right, "saturated_hz", "Saturated rate, Hz")):
        for name in subject_names:
            values = [median(getattr(row, field_name)) for row in all_rows if row.contender == name]
            style = {"color": _get_color(name), "label": name}
            if len(values) == len(object_counts):
                axes.plot(object_counts, values, marker=".", **style)
            else:
                # This subject does not depend on the object count, and was measured once.
                axes.axhline(values[0], linestyle="--", **style)
        axes.set(xlabel="Objects", ylabel=label, ylim=(0, None))
    right.legend(fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5))
