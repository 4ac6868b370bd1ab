"""Carries the detections of a keyframe through the frames that follow it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edgeyolo_core.imaging.box_flow import measure_box_motion
from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes
from edgeyolo_core.structures.detections import Detections

# An object has left the frame once less than this fraction of its box is inside.
_MIN_VISIBLE_FRACTION = 0.25
_BORDER_PX = 1.0
# The standard deviation that one frame adds to a center, as a fraction of the square root of the box's area. It adds
# up linearly, since the errors of successive frames are correlated.
_MEASURED_STD = 0.03
_EXTRAPOLATED_STD = 0.2

_STATE_DTYPE = np.dtype(
    [
        ("xyxy", np.float64, 4),  # Including the part outside the frame
        ("area", np.float64),  # Of the part that was inside the keyframe, at the current scale
        ("shift", np.float64, 2),  # The last displacement in pixels
        ("std", np.float64),  # Pixels
        ("is_measured", bool),  # In every frame since the keyframe
    ]
)


class BoxCarrier:
    """Moves the boxes of one keyframe from frame to frame by optical flow.

    A box whose flow cannot be measured repeats its previous displacement, or stays if it has had none.

    Args:
        detections: The keyframe's detections.
        gray: The keyframe in grayscale, at any resolution.
        frame_wh: The size of the frame that the boxes refer to.

    Attributes:
        frame_count: The number of frames through which the boxes have been carried.
    """

    def __init__(self, detections: Detections, gray: np.ndarray, frame_wh: tuple[int, int]) -> None:
        self._detections = replace(detections, saturated=False, truncated=False)
        self._gray = gray
        self._limit = np.array(frame_wh * 2, np.float64)
        self._gray_scale = np.array(gray.shape[::-1] * 2) / self._limit
        xyxy = detections.xyxy
        sizes = compute_box_sizes(xyxy)
        # An object at a border is assumed to have as much outside as inside, so its box grows as it enters.
        is_cut_off = np.hstack([xyxy[:, :2], frame_wh - xyxy[:, 2:]]) < _BORDER_PX
        self._states = np.zeros(len(detections), _STATE_DTYPE)
        self._states["xyxy"] = xyxy + is_cut_off * np.hstack([-sizes, sizes])
        self._states["area"] = sizes.prod(1)
        self._states["is_measured"] = True
        self.frame_count = 0

    def advance_to(self, gray: np.ndarray) -> Detections:
        """Return the detections in the next frame, `gray`, without those that have left it."""
        states = self._states
        if len(states):
            self._move_boxes(gray)
        self._gray = gray
        self.frame_count += 1
        xyxy = states["xyxy"].clip(0, self._limit).astype(np.float32)
        is_visible = compute_box_sizes(xyxy).prod(1) > _MIN_VISIBLE_FRACTION * states["area"]
        self._states = states[is_visible]
        carried = replace(self._detections, xyxy=xyxy, flow_variance=states["std"] ** 2)
        self._detections = carried.select_rows(is_visible)
        return self._detections

    def get_measured_detections(self) -> Detections:
        """Return the rows of the last result whose flow was measured in every frame, rather than extrapolated."""
        return self._detections.select_rows(self._states["is_measured"])

    def _move_boxes(self, gray: np.ndarray) -> None:
        states = self._states
        visible_xyxy = states["xyxy"].clip(0, self._limit)
        shift, scale, is_measured = measure_box_motion(self._gray, gray, visible_xyxy * self._gray_scale)
        scale[~is_measured] = 1
        states["shift"][is_measured] = shift[is_measured] / self._gray_scale[:2]
        centers = np.tile(compute_box_centers(visible_xyxy), 2)
        states["xyxy"] = centers + (states["xyxy"] - centers) * scale[:, None] + np.tile(states["shift"], 2)
        states["area"] *= scale**2
        states["std"] += np.where(is_measured, _MEASURED_STD, _EXTRAPOLATED_STD) * np.sqrt(states["area"])
        states["is_measured"] &= is_measured
