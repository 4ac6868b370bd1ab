"""A constant-velocity Kalman filter with a variable time step, vectorized over a structured array of tracks."""

from __future__ import annotations

import numpy as np

from edgeyolo_core.structures.boxes import compute_box_centers, compute_box_sizes

# Standard deviations are in units of the box's scale, so one covariance applies to both axes.
MEASUREMENT_STD = 0.1
NOMINAL_SCORE = 0.8
"""The confidence at which `MEASUREMENT_STD` applies. The standard deviation is inversely proportional to it."""
_MIN_SCORE = 0.05
_INITIAL_VELOCITY_STD = 1.5
"""In box scales per second."""
_PROCESS_NOISE_STD = 0.35
"""The change in velocity over one second, in box scales per second."""
# Localization errors do not shrink with the box, so small boxes get relatively more tolerance.
_SCALE_OFFSET_PX = 8.0
_SIZE_GAIN_RANGE = (0.2, 0.6)

STATE_FIELDS = [
    ("center", np.float64, 2),  # Pixels
    ("size", np.float64, 2),  # Pixels
    ("velocity", np.float64, 2),  # Pixels per second
    ("covariance", np.float64, (2, 2)),  # Of position and velocity
    ("last_center", np.float64, 2),  # The last measurement, moved with the camera since
]


def initialize_tracks(tracks: np.ndarray, xyxy: np.ndarray) -> None:
    """Set the state of the zero-filled `tracks` in place from their first boxes `xyxy`."""
    tracks["center"] = tracks["last_center"] = compute_box_centers(xyxy)
    tracks["size"] = compute_box_sizes(xyxy)
    tracks["covariance"] = [[MEASUREMENT_STD**2, 0], [0, _INITIAL_VELOCITY_STD**2]]


def get_track_boxes(tracks: np.ndarray) -> np.ndarray:
    """Return the estimated (n, 4) xyxy boxes of `tracks` in pixels."""
    return np.hstack([tracks["center"] - tracks["size"] / 2, tracks["center"] + tracks["size"] / 2])


def compute_box_scales(sizes_wh: np.ndarray) -> np.ndarray:
    """Return the unit of the standard deviations, in pixels, for each of the (n, 2) box sizes `sizes_wh`."""
    return np.sqrt(sizes_wh[:, 0] * sizes_wh[:, 1]) + _SCALE_OFFSET_PX


def compute_innovation_variance(tracks: np.ndarray) -> np.ndarray:
    """Return the variance of the next measured position of each of `tracks`, in squared box scales."""
    return tracks["covariance"][:, 0, 0] + MEASUREMENT_STD**2


def predict_tracks(tracks: np.ndarray, elapsed_s: float) -> None:
    """Apply the prediction step for `elapsed_s` seconds to `tracks` in place."""
    transition = np.array([[1, elapsed_s], [0, 1]])
    unit_noise = np.array([[elapsed_s**3 / 3, elapsed_s**2 / 2], [elapsed_s**2 / 2, elapsed_s]])
    tracks["center"] += elapsed_s * tracks["velocity"]
    tracks["covariance"] = transition @ tracks["covariance"] @ transition.T + _PROCESS_NOISE_STD**2 * unit_noise


def apply_camera_motion(tracks: np.ndarray, motion: np.ndarray) -> None:
    """Transform `tracks` in place by `motion`, a 2x3 similarity transform in pixels."""
    scaled_rotation = motion[:, :2]
    for field in ("center", "last_center"):
        tracks[field] = tracks[field] @ scaled_rotation.T + motion[:, 2]
    tracks["velocity"] = tracks["velocity"] @ scaled_rotation.T
    tracks["size"] *= np.hypot(*scaled_rotation[0])


def update_tracks(tracks: np.ndarray, indices: np.ndarray, xyxy: np.ndarray, scores: np.ndarray) -> None:
    """Apply the update step in place to the `tracks` at `indices`, with the boxes `xyxy` and their `scores`."""
    centers, sizes = compute_box_centers(xyxy), tracks["size"][indices]
    covariance = tracks["covariance"][indices]
    innovation = centers - tracks["center"][indices]
    size_innovation = compute_box_sizes(xyxy) - sizes
    # A low score or a change in size suggests an occlusion, which displaces the center of the box.
    weights = (np.maximum(scores, _MIN_SCORE) / NOMINAL_SCORE) ** 2
    size_change = (size_innovation**2).mean(1) / compute_box_scales(sizes) ** 2
    measurement_variance = MEASUREMENT_STD**2 / weights + size_change
    gain = covariance[:, 0] / (covariance[:, 0, 0] + measurement_variance)[:, None]
    tracks["center"][indices] += gain[:, :1] * innovation
    tracks["velocity"][indices] += gain[:, 1:] * innovation
    # The size has no velocity, or a box that shrinks during an occlusion would be extrapolated to zero.
    size_gain = np.clip(gain[:, 0], *_SIZE_GAIN_RANGE) * np.minimum(weights, 1)
    tracks["size"][indices] += size_gain[:, None] * size_innovation
    tracks["covariance"][indices] -= gain[:, :, None] * covariance[:, None, 0]
    tracks["last_center"][indices] = centers
