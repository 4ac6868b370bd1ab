"""Selects visually diverse frames from a recording of any length, in one pass and with bounded memory."""

from __future__ import annotations

from typing import Iterable

import cv2
import numpy as np

MAX_FRAMES = 2000
_THUMBNAIL_WH = (32, 24)
# Frames are duplicates if no thumbnail pixel differs by this many intensity levels, which is far above sensor noise.
_DUPLICATE_THRESHOLD = 12


class DiverseFrameSelector:
    """Selects up to `max_count` frames by the distance between their thumbnails.

    Once the selection is full, a candidate replaces the blurrier frame of the closest selected pair if its distance
    to every selected frame exceeds that pair's distance. The BGR `existing_images` count as selected, but are never
    replaced and do not count toward `max_count`. Recordings get equal shares, as far as they have distinct frames.

    Attributes:
        existing_matches: A (frame index, index into `existing_images`) pair for each candidate that duplicates one.
    """

    def __init__(self, max_count: int, existing_images: Iterable[np.ndarray] = ()) -> None:
        self.existing_matches: set[tuple[int, int]] = set()
        self._existing_thumbnails = np.array([_create_thumbnail(_downscale_image(image)) for image in existing_images])
        self._thumbnails = np.empty((max_count, _THUMBNAIL_WH[0] * _THUMBNAIL_WH[1] * 3), np.float32)
        # The diagonal is each selected frame's distance to the nearest existing image.
        self._squared_distances = np.full((max_count, max_count), np.inf, np.float32)
        self._sharpness = np.empty(max_count)
        self._frame_indices: list[int] = []
        self._recording_indices = np.empty(max_count, int)
        # By recording index, until the selection changes.
        self._replacements: dict[int, tuple[int, float]] = {}

    @property
    def selected_indices(self) -> list[int]:
        """The indices of the currently selected frames, in ascending order."""
        return sorted(self._frame_indices)

    def add_candidate(self, frame_index: int, image: np.ndarray, recording_index: int = 0) -> bool:
        """Select the BGR `image` if it increases the diversity, and return whether it does.

        `frame_index` must be unique among all recordings, and `recording_index` identifies the image's own.
        """
        downscaled = _downscale_image(image)
        thumbnail = _create_thumbnail(downscaled)
        existing_distances = _compute_squared_distances(thumbnail, self._existing_thumbnails)
        if _is_duplicate(thumbnail, self._existing_thumbnails, existing_distances):
            self.existing_matches.add((frame_index, int(existing_distances.argmin())))
            return False
        existing_distance = existing_distances.min(initial=np.inf)
        selected_count = len(self._frame_indices)
        max_count = len(self._thumbnails)
        squared_distances = _compute_squared_distances(thumbnail, self._thumbnails[:selected_count])
        if _is_duplicate(thumbnail, self._thumbnails, squared_distances):
            return False
        if selected_count < max_count:
            slot = selected_count
            self._frame_indices.append(frame_index)
        else:
            if recording_index not in self._replacements:
                self._replacements[recording_index] = self._find_replacement(recording_index)
            slot, min_distance = self._replacements[recording_index]
            if min(squared_distances.min(), existing_distance) <= min_distance:
                return False
            self._frame_indices[slot] = frame_index
        self._replacements.clear()
        self._recording_indices[slot] = recording_index
        self._thumbnails[slot] = thumbnail
        self._sharpness[slot] = cv2.norm(cv2.Laplacian(downscaled, cv2.CV_16S))
        self._squared_distances[slot, :selected_count] = squared_distances
        self._squared_distances[:selected_count, slot] = squared_distances
        self._squared_distances[slot, slot] = existing_distance
        return True

    def _find_replacement(self, recording_index: int) -> tuple[int, float]:
        """Return the slot that a frame of `recording_index` may replace, and the squared distance it must exceed."""
        counts = np.bincount(self._recording_indices, minlength=recording_index + 1)
        is_below_share = counts[recording_index] + 1 < counts.max()
        is_replaceable = self._recording_indices == (counts.argmax() if is_below_share else recording_index)
        nearest_distances = np.where(is_replaceable, self._squared_distances.min(1), np.inf)
        slot = int(nearest_distances.argmin())
        min_distance = 0.0 if is_below_share else float(nearest_distances[slot])
        neighbor = int(self._squared_distances[slot].argmin())
        if is_replaceable[neighbor] and self._sharpness[neighbor] < self._sharpness[slot]:
            slot = neighbor
        return slot, min_distance


def _downscale_image(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (10 * _THUMBNAIL_WH[0], 10 * _THUMBNAIL_WH[1]))


def _create_thumbnail(downscaled: np.ndarray) -> np.ndarray:
    # OpenCV's area interpolation is much faster for a factor of 2 than for others.
    halved = cv2.resize(downscaled, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(halved, _THUMBNAIL_WH, interpolation=cv2.INTER_AREA).ravel().astype(np.float32)


def _is_duplicate(thumbnail: np.ndarray, rows: np.ndarray, squared_distances: np.ndarray) -> bool:
    """Return whether `thumbnail` duplicates the nearest of `rows`, according to their `squared_distances`."""
    if not len(squared_distances):
        return False
    return bool(np.abs(rows[squared_distances.argmin()] - thumbnail).max() < _DUPLICATE_THRESHOLD)


def _compute_squared_distances(vector: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the squared distance of `vector` from each of `rows`, without NumPy's array of all differences."""
    if not len(rows):
        return np.empty(0, np.float32)
    # The nearest neighbor of each row among the single `vector`. The Python binding cannot return a full matrix.
    return cv2.batchDistance(rows, vector[None], cv2.CV_32F, normType=cv2.NORM_L2SQR, K=1)[0].ravel()
