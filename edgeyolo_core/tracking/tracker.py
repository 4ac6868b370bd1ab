"""Assigns persistent track ids to detections. Low-confidence ones continue tracks, as in ByteTrack (arXiv 2110.06864).

The trackers of supervision, Norfair and motpy all require SciPy, which a robot otherwise does not need.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.common.settings import BOOLEAN, Settings, define_setting, require_number
from edgeyolo_core.imaging.camera_motion import CameraMotionEstimator
from edgeyolo_core.imaging.image_argument import validate_image
from edgeyolo_core.imaging.lazy_image import AnyImage, LazyImage
from edgeyolo_core.inference.class_thresholds import get_class_thresholds
from edgeyolo_core.structures.detections import Detections, check_detections
from edgeyolo_core.tracking import appearance, kalman_filter
from edgeyolo_core.tracking.association import associate_detections
from edgeyolo_core.tracking.frame_clock import FrameClock

# The confidence that confirms a track immediately.
_HIGH_SCORE = 0.5
# A longer gap between two frames resets the tracker.
_MAX_FRAME_GAP_S = 5.0
# With a higher weight, a single false positive just above the start score would confirm a track.
_MAX_EVIDENCE_WEIGHT = 2
# The minimum weight of a detection with a score of 1 in its track's average appearance. It falls with the cube of
# the score, because an occluded box shows another object's colors.
_APPEARANCE_GAIN = 0.2
# Each vote discounts the earlier ones by this factor, so that a closer view can correct the class.
_VOTE_DECAY = 0.98


@dataclass(frozen=True)
class TrackingSettings(Settings):
    """The tracking parameters of the detector node and of `edgeyolo detect`."""

    track: bool = define_setting(False, BOOLEAN, "Assign a persistent track id to each object.")
    track_start_score: float = define_setting(
        0.25, require_number(0, 1), "Minimum confidence to start a track. A lower one can only continue a track."
    )
    track_memory_s: float = define_setting(
        2.0, require_number(0, 60), "Seconds for which an occluded or undetected object keeps its track id."
    )
    track_camera_motion: bool = define_setting(
        True, BOOLEAN, "Compensate for camera motion, estimated from the images with optical flow."
    )

    def create_tracker(self) -> Tracker | None:
        """Return a new `Tracker` with these settings, or None if `track` is false."""
        return Tracker(self.track_memory_s, self.track_camera_motion, self.track_start_score) if self.track else None


class Tracker:
    """Tracks objects in the frames of one camera. Track ids start at 1 and are never reused.

    All tracks are dropped when the classes or the image size change, or when the timestamps jump.

    Args:
        memory_s: Seconds for which an undetected object keeps its track id.
        camera_motion: Whether to compensate for camera motion. This needs the image of each frame.
        start_score: The minimum confidence to start a track. A lower one can only continue a track.
    """

    def __init__(
        self,
        memory_s: float = TrackingSettings.track_memory_s,
        camera_motion: bool = TrackingSettings.track_camera_motion,
        start_score: float = TrackingSettings.track_start_score,
    ) -> None:
        self._memory_s = memory_s
        self._compensates_motion = camera_motion
        self._start_score = start_score
        self._next_id = 1
        self._stream_key: object = None
        self._clock = FrameClock(max(_MAX_FRAME_GAP_S, memory_s))
        self._reset_tracks(class_count=0, descriptor_length=0)

    def _reset_tracks(self, class_count: int, descriptor_length: int) -> None:
        fields: list[Any] = [
            ("id", np.int64),  # 0 until the track is confirmed
            ("class_id", np.intp),  # The class with the most votes
            ("last_seen_s", np.float64),
            ("detection_count", np.int64),
            *kalman_filter.STATE_FIELDS,
            ("evidence", np.float64),  # The accumulated confidence above the start score
            ("appearance", np.float32, (descriptor_length,)),
            ("votes", np.float32, (class_count,)),
        ]
        self._tracks = np.zeros(0, np.dtype(fields, align=True))
        self._motion_estimator = CameraMotionEstimator()

    def __call__(
        self,
        detections: Detections,
        time_s: float | None,
        image: AnyImage | None = None,
        score_threshold: float = PostprocessSettings.score_threshold,
        class_thresholds: Any = (),
        flow: Detections | None = None,
        frame_count: int = 1,
    ) -> Detections:
        """Update the tracks with one frame.

        Args:
            detections: The frame's detections, including low-confidence ones.
            time_s: The capture time of the frame in seconds. If it is None for every frame, 25 Hz is assumed.
            image: The BGR frame, for appearance matching and camera motion compensation.
            score_threshold: The minimum confidence of a returned detection.
            class_thresholds: A dict from class name to the score that replaces `score_threshold` for that class, or
                another form of the setting of this name. A score below `score_threshold` also caps `start_score`.
            flow: Rows of the previous call's result, moved to this frame by optical flow. They correct the predicted
                positions of their tracks.
            frame_count: The number of frames that this call stands for, if the network skips some. Above 1, a
                detection counts twice toward confirmation, which would otherwise take that many times longer.

        Returns:
            The detections that belong to a confirmed track and reach their threshold, with `track_id` set. Each has
            the class that its track's detections have voted for, or its own if it is below that class's threshold.

        Raises:
            UserError: `class_thresholds` has an invalid score, or names a class that `detections` does not have.
                Or `detections` or `image` has another type.
        """
        check_detections(detections)
        thresholds, start_scores = self._resolve_thresholds(detections.classes, score_threshold, class_thresholds)
        lazy_image = None if image is None else validate_image(image)
        self._predict_tracks(detections, time_s or 0.0, lazy_image, frame_count)
        if flow is not None:
            self._apply_flow(flow)

        if lazy_image is None:
            descriptors = np.zeros((len(detections), 0), np.float32)
        else:
            descriptors = appearance.compute_descriptors(lazy_image, detections.xyxy)
        indices = associate_detections(detections, descriptors, self._tracks, self._clock.time_s)
        is_matched = indices >= 0
        kalman_filter.update_tracks(
            self._tracks, indices[is_matched], detections.xyxy[is_matched], detections.score[is_matched]
        )
        is_new = ~is_matched & (detections.score >= np.maximum(thresholds, start_scores)[detections.class_id])
        if is_new.any():
            indices[is_new] = self._start_tracks(detections.xyxy[is_new], descriptors[is_new])

        is_tracked = is_matched | is_new
        detections, indices = detections.select_rows(is_tracked), indices[is_tracked]
        self._record_detections(indices, detections.score, descriptors[is_tracked])
        self._vote_for_classes(indices, detections, thresholds)
        weight = min(frame_count, _MAX_EVIDENCE_WEIGHT)
        self._confirm_tracks(indices, detections.score, start_scores[detections.class_id], weight)
        track_ids, class_ids = self._tracks["id"][indices], self._tracks["class_id"][indices]
        self._remove_ended_tracks(indices, lazy_image)
        # The threshold of the voted class must not hide a detection that reaches its own.
        class_ids = np.where(detections.score >= thresholds[class_ids], class_ids, detections.class_id)
        is_reported = (track_ids > 0) & (detections.score >= thresholds[class_ids])
        return replace(detections, class_id=class_ids, track_id=track_ids).select_rows(is_reported)

    def _resolve_thresholds(
        self, classes: tuple[str, ...], score_threshold: float, class_thresholds: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the reporting threshold and the start score of each of `classes`."""
        thresholds = np.full(len(classes), score_threshold, np.float32)
        start_scores = np.full(len(classes), self._start_score, np.float32)
        if not class_thresholds:
            return thresholds, start_scores
        settings = PostprocessSettings(score_threshold, class_thresholds=class_thresholds)
        overrides = get_class_thresholds(settings, classes).reporting_scores
        return overrides, np.where(overrides < thresholds, np.minimum(overrides, start_scores), start_scores)

    def _predict_tracks(self, detections: Detections, time_s: float, image: LazyImage | None, frame_count: int) -> None:
        stream_key = (detections.classes, None if image is None else image.size_wh)
        elapsed_s = self._clock.advance_to(time_s, frame_count)
        if stream_key != self._stream_key or elapsed_s is None:
            self._reset_tracks(len(detections.classes), 0 if image is None else appearance.DESCRIPTOR_LENGTH)
        else:
            kalman_filter.predict_tracks(self._tracks, elapsed_s)
        self._stream_key = stream_key
        if image is None or not self._compensates_motion:
            return
        objects_xyxy = detections.xyxy[detections.score >= _HIGH_SCORE]
        motion = self._motion_estimator.estimate_motion(image, objects_xyxy)
        if motion is not None:
            kalman_filter.apply_camera_motion(self._tracks, motion)

    def _apply_flow(self, flow: Detections) -> None:
        """Use the boxes of `flow` as measurements of their tracks. Unknown track ids are ignored."""
        assert flow.track_id is not None
        _, track_indices, rows = np.intersect1d(self._tracks["id"], flow.track_id, return_indices=True)
        scores = np.full(len(rows), kalman_filter.NOMINAL_SCORE)
        kalman_filter.update_tracks(self._tracks, track_indices, flow.xyxy[rows], scores)

    def _start_tracks(self, xyxy: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
        """Append a tentative track for each of the boxes `xyxy`, and return their indices."""
        new_tracks = np.zeros(len(xyxy), self._tracks.dtype)
        kalman_filter.initialize_tracks(new_tracks, xyxy)
        new_tracks["appearance"] = descriptors
        self._tracks = np.concatenate([self._tracks, new_tracks])
        return np.arange(len(self._tracks) - len(xyxy), len(self._tracks))

    def _record_detections(self, indices: np.ndarray, scores: np.ndarray, descriptors: np.ndarray) -> None:
        tracks = self._tracks
        tracks["last_seen_s"][indices] = self._clock.time_s
        tracks["detection_count"][indices] += 1
        gains = np.maximum(1 / tracks["detection_count"][indices], _APPEARANCE_GAIN * scores**3).astype(np.float32)
        averages = tracks["appearance"][indices]
        tracks["appearance"][indices] = averages + gains[:, None] * (descriptors - averages)

    def _vote_for_classes(self, indices: np.ndarray, detections: Detections, thresholds: np.ndarray) -> None:
        """Add the score of each of `detections` that reaches its threshold to the votes of its track in `indices`."""
        is_voting = detections.score >= thresholds[detections.class_id]
        indices = indices[is_voting]
        votes = self._tracks["votes"][indices] * _VOTE_DECAY
        votes[np.arange(len(indices)), detections.class_id[is_voting]] += detections.score[is_voting]
        self._tracks["votes"][indices] = votes
        self._tracks["class_id"][indices] = votes.argmax(1)

    def _confirm_tracks(self, indices: np.ndarray, scores: np.ndarray, start_scores: np.ndarray, weight: int) -> None:
        """Add `scores`, `weight` times, to the evidence of the tracks at `indices`, and assign ids once it suffices."""
        # Most false positives are intermittent, so a track is confirmed only once its scores add up to a high one.
        tracks = self._tracks
        evidence = np.maximum(tracks["evidence"][indices] + weight * (scores - start_scores), 0)
        tracks["evidence"][indices] = evidence
        indices = indices[(tracks["id"][indices] == 0) & (evidence >= _HIGH_SCORE - start_scores)]
        tracks["id"][indices] = self._next_id + np.arange(len(indices))
        self._next_id += len(indices)

    def _remove_ended_tracks(self, detected_indices: np.ndarray, image: LazyImage | None) -> None:
        """Remove the undetected tracks that are tentative, were last seen over `memory_s` ago, or have left `image`."""
        is_active = (self._clock.time_s - self._tracks["last_seen_s"] <= self._memory_s) & (self._tracks["id"] > 0)
        if image is not None:
            # An id would otherwise pass to the next object at that border. If the camera has turned away instead, the
            # last center is outside too, and the track remains.
            centers = np.stack([self._tracks["last_center"], self._tracks["center"]])
            was_inside, is_inside = ((centers >= 0) & (centers <= image.size_wh)).all(2)
            is_active &= is_inside | ~was_inside
        is_active[detected_indices] = True
        if not is_active.all():
            self._tracks = self._tracks[is_active]
