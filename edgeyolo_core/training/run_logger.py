"""The reports of a training run: results.csv, plots, TensorBoard events and sample predictions."""

from __future__ import annotations

import socket
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Dict, Optional, Sequence

import numpy as np
from matplotlib.figure import Figure
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from edgeyolo_core.common.atomic_write import replace_atomically, translate_write_errors
from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.progress_bar import ProgressBar
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.imaging.letterbox import apply_letterbox, compute_resized_wh
from edgeyolo_core.inference.nms import run_nms
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.training import run_directory
from edgeyolo_core.training.losses.detection_losses import TERMS
from edgeyolo_core.visualization.annotation import annotate, create_image_grid

# One epoch's value for each of `COLUMNS`. AP and AP50 are None for an epoch without evaluation.
EpochMetrics = Dict[str, Optional[float]]
# Stored in checkpoints and in results.csv.
COLUMNS = ("epoch", "step", "minutes", "stage", "rate", "loss", *TERMS, "skipped_steps", "AP", "AP50")
_TENSORBOARD_TAGS = {
    "rate": "rate",
    "AP": "val/AP",
    "AP50": "val/AP50",
    **{name: f"loss/{name}" for name in ("loss", *TERMS)},
}
_PLOTTED_COLUMNS = {"Loss": TERMS, "Validation mAP, %": ("AP50", "AP")}
_TILE_WH = (480, 480)
_TILE_COUNT = 12


class RunLogger:
    """Writes the reports of a run into `directory`. A failed write raises `WriteError`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._events_directory = directory / run_directory.EVENTS_DIRECTORY
        with translate_write_errors(self._events_directory):
            self._events_directory.mkdir(exist_ok=True)
            # On a full disk, SummaryWriter's thread dies and the run blocks forever, and EventsWriter leaks its file.
            file_name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
            self._event_writer = RecordWriter(str(self._events_directory / file_name))

    def log_start(self, history: Sequence[EpochMetrics]) -> None:
        """Start a session after the checkpoint's `history`.

        Its last epoch is logged again, because a run can be killed between saving the checkpoint and logging.
        """
        self._write_event(0, file_version="brain.Event:2")
        # TensorBoard discards earlier events whose step is at or after that of a START event.
        self._write_event(history[-1]["step"] if history else 0, session_log=SessionLog(status=SessionLog.START))
        if history:
            self.log_epoch(history)

    def log_epoch(self, history: Sequence[EpochMetrics]) -> None:
        """Log the last epoch of `history`. results.csv is rewritten in full, so it always matches the checkpoint."""
        rows = ([_format_csv_value(metrics[name]) for name in COLUMNS] for metrics in history)
        run_directory.write_csv(self._directory / run_directory.RESULTS_FILE, COLUMNS, rows)
        latest = history[-1]
        for name, tag in _TENSORBOARD_TAGS.items():
            if latest[name] is not None:
                self._write_event(latest["step"], summary=scalar(tag, latest[name]))
        with translate_write_errors(self._events_directory):
            self._event_writer.flush()
        if latest["AP"] is not None:
            self._write_plots(history)

    def write_predictions(self, split: Split, detections_by_image: Sequence[Detections], nms_kind: str) -> None:
        """Write a grid of evenly spaced images of `split`, annotated with their `detections_by_image`.

        The detections are filtered with the default thresholds and `nms_kind`.
        """
        defaults = PostprocessSettings()
        tiles = []
        for image_index in np.unique(np.linspace(0, len(split) - 1, _TILE_COUNT).astype(int)).tolist():
            source_wh = split.get_size_wh(image_index)
            width, height = compute_resized_wh(source_wh, _TILE_WH)
            tile = np.empty((height, width, 3), np.uint8)
            apply_letterbox(read_split_image(split, image_index), tile, "stretch")
            detections = detections_by_image[image_index]
            # Evaluation uses a higher NMS IoU threshold than inference.
            kept_indices = run_nms(
                detections.xyxy, detections.class_id, defaults.nms_iou, defaults.resolve_max_detections(), nms_kind
            )
            kept_indices = kept_indices[detections.score[kept_indices] >= defaults.score_threshold]
            tile_detections = replace(
                detections,
                xyxy=detections.xyxy[kept_indices] * (width / source_wh[0]),
                score=detections.score[kept_indices],
                class_id=detections.class_id[kept_indices],
                image_wh=(width, height),
            )
            tiles.append(annotate(tile, tile_detections))
        write_image(self._directory / run_directory.PREDICTIONS_FILE, create_image_grid(tiles))

    def close(self) -> None:
        """Flush and close the TensorBoard event file."""
        with translate_write_errors(self._events_directory), closing(self._event_writer):
            self._event_writer.flush()

    def _write_event(self, step: float | None, **content: object) -> None:
        with translate_write_errors(self._events_directory):
            self._event_writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def _write_plots(self, history: Sequence[EpochMetrics]) -> None:
        figure = Figure((11, 4), layout="constrained")
        for axes, (title, names) in zip(figure.subplots(1, 2), _PLOTTED_COLUMNS.items()):
            for name in names:
                points = [(metrics["epoch"], metrics[name]) for metrics in history if metrics[name] is not None]
                axes.plot(*np.array(points).reshape(-1, 2).T, marker=".", label=name)
            # Each stage has different loss functions, so the loss is discontinuous at these lines.
            for metrics, next_metrics in zip(history, history[1:]):
                if metrics["stage"] != next_metrics["stage"]:
                    axes.axvline(metrics["epoch"], color="gray", linestyle=":")
            axes.set(title=title, xlabel="epoch (dotted: a new stage)", ylim=(0, None))
            axes.grid(alpha=0.3)
            axes.legend()
        with replace_atomically(self._directory / run_directory.PLOTS_FILE) as temporary_path:
            figure.savefig(temporary_path, dpi=100)


def format_epoch_summary(metrics: EpochMetrics, remaining_s: float) -> str:
    """Return the console line for one epoch's `metrics`, with `remaining_s` as the estimated time left."""
    format_specs = {"stage": "d", "loss": ".3f", "AP50": ".1f", "AP": ".1f"}
    items = [f"{name} {metrics[name]:{spec}}" for name, spec in format_specs.items() if metrics[name] is not None]
    if metrics["skipped_steps"]:
        items.append(f"{metrics['skipped_steps']} non-finite steps skipped")
    if remaining_s:
        items.append(f"{ProgressBar.format_interval(remaining_s)} left")
    return f"Epoch {metrics['epoch']:g}: {', '.join(items)}"


def _format_csv_value(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.5g}"
