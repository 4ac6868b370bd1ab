"""Estimates the global image motion between consecutive frames, for camera motion compensation."""

from __future__ import annotations

import cv2
import numpy as np

from edgeyolo_core.imaging.lazy_image import AnyImage, LazyImage

_MAX_SIDE_PX = 320
_MAX_FEATURES = 150
_MIN_INLIERS = 12


class CameraMotionEstimator:
    """Tracks background features with sparse optical flow, in a downscaled grayscale copy of each frame."""

    def __init__(self) -> None:
        self._previous_gray: np.ndarray | None = None
        self._previous_features: np.ndarray | None = None

    def estimate_motion(self, image: AnyImage, objects_xyxy: np.ndarray) -> np.ndarray | None:
        """Return the 2x3 similarity transform from the previous frame to `image` in pixels, or None if unknown.

        No features are taken from the boxes `objects_xyxy`, because objects move independently of the camera.
        """
        image = LazyImage.from_image(image)
        scale = min(1.0, _MAX_SIDE_PX / max(image.size_wh))
        width, height = (max(1, round(side * scale)) for side in image.size_wh)
        # Two steps, because INTER_AREA on a full-size frame costs more than the rest of this method.
        intermediate = cv2.resize(image.decode_at_least((width, height)), (2 * width, 2 * height))
        gray = cv2.resize(cv2.cvtColor(intermediate, cv2.COLOR_BGR2GRAY), (width, height), interpolation=cv2.INTER_AREA)
        motion = self._fit_transform(gray)
        background_mask = np.full_like(gray, 255)
        for left, top, right, bottom in np.rint(objects_xyxy * scale).astype(int).tolist():
            background_mask[max(0, top - 2) : bottom + 2, max(0, left - 2) : right + 2] = 0
        self._previous_gray = gray
        self._previous_features = cv2.goodFeaturesToTrack(gray, _MAX_FEATURES, 0.01, 8, mask=background_mask)
        if motion is not None:
            motion[:, 2] /= scale
        return motion

    def _fit_transform(self, gray: np.ndarray) -> np.ndarray | None:
        features = self._previous_features
        if self._previous_gray is None or features is None or self._previous_gray.shape != gray.shape:
            return None
        moved_features, status, _ = cv2.calcOpticalFlowPyrLK(
            self._previous_gray, gray, features, features.copy(), winSize=(13, 13), maxLevel=4
        )
        is_tracked = status.ravel() == 1
        if is_tracked.sum() < _MIN_INLIERS:
            return None
        motion, inliers = cv2.estimateAffinePartial2D(
            features[is_tracked], moved_features[is_tracked], ransacReprojThreshold=1.5
        )
        return motion if motion is not None and inliers.sum() >= _MIN_INLIERS else None
