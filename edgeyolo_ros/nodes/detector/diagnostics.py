"""Computes the detector's /diagnostics status for one camera."""

from __future__ import annotations

import time
from dataclasses import dataclass

from rclpy.node import Node

from edgeyolo_core.backends.base import Backend
from edgeyolo_core.inference.pipeline.statistics import PipelineStatistics
from edgeyolo_ros.nodes.common.diagnostics_publisher import ERROR, OK, WARN
from edgeyolo_ros.nodes.common.runner import DISCOVERY_TIMEOUT_S
from edgeyolo_ros.nodes.detector.annotated_image_publisher import AnnotatedImagePublisher
from edgeyolo_ros.nodes.detector.source_input import SourceInput
from edgeyolo_ros.nodes.detector.topic_input import TopicInput

# Much longer than inference on one frame takes with any model, even on a slow CPU.
STALL_TIMEOUT_S = 15.0
# These states are logged where they arise, or need no log message.
_UNLOGGED_STATES = ("bad frames", "building engine", "loading model", "disabled", "model refused", "no stream")


def count_pending_frames(totals: PipelineStatistics) -> int:
    """Return the number of frames that are in the pipeline according to `totals`."""
    return totals.received - totals.dropped - totals.bad - totals.processed


@dataclass(frozen=True)
class NodeState:
    """The inputs to the diagnostics that are common to all cameras.

    Attributes:
        lifecycle_state: One of unconfigured, inactive, active and finalized.
        backend: The backend of the loaded model, or None if no model is loaded.
        model_name: The model in use.
        next_model_name: The model being loaded, or "".
        model_change_error: Why the last model change failed, or "".
        has_default_max_detections: The user has not set `max_detections`, and so does not expect truncation.
    """

    lifecycle_state: str
    backend: Backend | None
    model_name: str
    next_model_name: str
    model_change_error: str
    has_default_max_detections: bool

    @property
    def backend_activity(self) -> str:
        """The state "loading model" or "building engine" while the backend is doing so, and otherwise ""."""
        return self.backend.activity if self.backend else ""


class CameraDiagnostics:
    """Derives one camera's diagnostic state and values from its input, its publishers and the pipeline.

    Attributes:
        skipped_count: The number of frames that `max_rate_hz` has kept out of the pipeline.
        last_frame_error: The error message of the last bad frame.
        frame_age_s: The time from the last frame's stamp to its publication, or None if its stamp was 0.
    """

    def __init__(
        self, node: Node, camera_input: TopicInput | SourceInput, annotated_image_publisher: AnnotatedImagePublisher
    ) -> None:
        self._node = node
        self._input = camera_input
        self._annotated_image_publisher = annotated_image_publisher
        self._start_time_s = time.monotonic()
        self._last_status_time_s = self._start_time_s
        self._last_progress_time_s = self._start_time_s
        self._previous_totals = PipelineStatistics()
        self._previous_skipped_count = 0
        self._logged_state = "ok"
        self.skipped_count = 0
        self.last_frame_error = ""
        self.frame_age_s: float | None = None

    def collect_status(self, totals: PipelineStatistics, node_state: NodeState) -> tuple[bytes, str, dict[str, object]]:
        """Return the diagnostic level, state and values for the interval since the last call, and log a state change.

        `totals` are the camera's cumulative statistics since the node started, and `node_state` is shared by all
        cameras.
        """
        now_s = time.monotonic()
        recent = totals - self._previous_totals
        # Read once, since the subscription thread increments it.
        skipped_count = self.skipped_count
        interval_s = max(now_s - self._last_status_time_s, 1e-3)
        if recent.processed or count_pending_frames(totals) <= 0 or node_state.backend_activity:
            self._last_progress_time_s = now_s
        level, state, advice = self._evaluate_state(recent, now_s - self._last_progress_time_s, node_state)

        input_wh = node_state.backend.input_wh if node_state.backend else None
        recent_input_count = recent.received + skipped_count - self._previous_skipped_count
        values = {
            "model": node_state.model_name if node_state.backend else "",
            "next_model": node_state.next_model_name,
            **self._input.get_diagnostic_values(),
            "input_size": f"{input_wh[0]}x{input_wh[1]}" if input_wh else "",
            "input_hz": f"{recent_input_count / interval_s:.1f}",
            "output_hz": f"{recent.processed / interval_s:.1f}",
            "keyframe_hz": f"{(recent.processed - recent.carried) / interval_s:.1f}",
            "received": totals.received + skipped_count,
            "processed": totals.processed,
            "carried": totals.carried,
            "dropped": totals.dropped,
            "skipped": skipped_count,
            "bad_frames": totals.bad,
            "saturated": totals.saturated,
            "truncated": totals.truncated,
            "tiles": totals.tiles,
            "skipped_tiles": totals.skipped_tiles,
            **self._format_timings(recent),
            "advice": advice,
        }
        self._previous_totals = totals
        self._previous_skipped_count = skipped_count
        self._last_status_time_s = now_s
        # Until the discovery timeout, a missing publisher may only be undiscovered.
        if now_s - self._start_time_s > DISCOVERY_TIMEOUT_S:
            self._log_state_change(state, advice)
        return level, state, values

    def _evaluate_state(
        self, recent: PipelineStatistics, stalled_s: float, node_state: NodeState
    ) -> tuple[bytes, str, str]:
        """Return the level, state and advice of the first condition that applies."""
        if activity := node_state.backend_activity:
            return WARN, activity, "Frames are dropped until this has finished."
        if stalled_s > STALL_TIMEOUT_S:
            return ERROR, "stalled", f"A frame has been in the pipeline for {stalled_s:.0f} s without a result."
        if node_state.lifecycle_state != "active":
            return WARN, node_state.lifecycle_state, "The node processes frames only in the active lifecycle state."
        if not self._input.enabled:
            return OK, "disabled", ""
        if recent.bad:
            level = WARN if recent.processed else ERROR
            return level, "bad frames", self.last_frame_error
        if problem := self._input.find_problem(has_recent_frames=recent.received > 0):
            return problem
        if recent.truncated and node_state.has_default_max_detections:
            return WARN, "too many objects", "max_detections discards the lowest-confidence detections. Increase it."
        if recent.saturated:
            advice = (
                "Every candidate of the model exceeds the confidence threshold, so low-confidence detections may be "
                "missing. Use smaller tiles or, if track is false, increase score_threshold."
            )
            return WARN, "too many objects", advice
        if throttling := self._annotated_image_publisher.describe_throttling():
            return WARN, "slow watcher", throttling
        if node_state.model_change_error:
            return WARN, "model refused", node_state.model_change_error
        return OK, "ok", ""

    def _format_timings(self, recent: PipelineStatistics) -> dict[str, str]:
        """Return the mean stage times and the last frame age in milliseconds, or "" for each if there was no frame."""
        frame_counts = dict.fromkeys(("preprocess", "inference", "postprocess", "latency"), recent.processed)
        frame_counts["inference"] -= recent.carried
        durations_s = {
            name: getattr(recent, f"{name}_s") / count if count else None for name, count in frame_counts.items()
        }
        durations_s["frame_age"] = self.frame_age_s if recent.processed else None
        return {f"{name}_ms": "" if value is None else f"{value * 1000:.1f}" for name, value in durations_s.items()}

    def _log_state_change(self, state: str, advice: str) -> None:
        if state in _UNLOGGED_STATES or state == self._logged_state:
            return
        self._logged_state = state
        if state == "ok":
            self._node.get_logger().info(self._input.describe_connection())
        else:
            self._node.get_logger().warning(f"{state}: {advice}")
