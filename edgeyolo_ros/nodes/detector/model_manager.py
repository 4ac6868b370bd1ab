"""Loads, replaces and unloads the detector node's model, and owns the pipeline that all cameras use."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Callable, Mapping, Sequence, Tuple

from edgeyolo_core.common.detector_settings import BackendSettings, PostprocessSettings
from edgeyolo_core.common.errors import BadFrame, Cancelled, UserError
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.inference.background_loader import BackgroundLoader
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.pipeline import Pipeline, PipelineResult
from edgeyolo_core.inference.pipeline.statistics import PipelineStatistics
from edgeyolo_core.ros_messages.fields import get_stamp_ns
from edgeyolo_ros.nodes.detector.camera_channel import CameraChannel
from edgeyolo_ros.nodes.detector.diagnostics import STALL_TIMEOUT_S, count_pending_frames

_LOADER_POLL_PERIOD_S = 0.02

# What the pipeline carries for each frame: the camera index and the image message.
_CameraFrame = Tuple[int, Any]


class ModelManager:
    """Owns the `Detector` and its `Pipeline`. Call all methods except `submit_frame` on the executor's thread.

    Args:
        channels: One channel per camera, which decodes that camera's frames.
        backend_settings: The backend settings for every model that is loaded.
        pipeline_options: Keyword arguments for every model's `Pipeline`.
        on_result: Called on a pipeline thread with each result, whose `frame` is (camera index, image message).

    Attributes:
        detector: The current detector, or None if no model is loaded.
        model_name: The `model` parameter value from which `detector` was loaded.
        loader: The load of the next model, or None if there is none.
    """

    def __init__(
        self,
        channels: Sequence[CameraChannel],
        backend_settings: BackendSettings,
        pipeline_options: Mapping[str, Any],
        on_result: Callable[[PipelineResult[Any]], None],
    ) -> None:
        self._channels = channels
        self._backend_settings = backend_settings
        self._pipeline_options = pipeline_options
        self._on_result = on_result
        self._postprocess_settings = PostprocessSettings()
        self._pipeline: Pipeline[Any] | None = None
        self._closed_pipeline_statistics = [PipelineStatistics() for _ in channels]
        self._detector_stop = threading.Event()
        self.detector: Detector | None = None
        self.model_name = ""
        self.loader: BackgroundLoader | None = None

    def set_postprocess_settings(self, settings: PostprocessSettings, is_model_changing: bool) -> None:
        """Apply `settings` to the current model and to all later ones.

        Raises:
            UserError: `settings` names a class that the current model lacks. With `is_model_changing` this is not
                an error, since the next model may have the class.
        """
        if self.detector:
            try:
                self.detector.postprocess_settings = settings
            except UserError:
                if not is_model_changing:
                    raise
        self._postprocess_settings = settings

    def load_model(self, model_name: str, stop: threading.Event) -> None:
        """Read the model `model_name` and start its pipeline.

        This does not wait for a TensorRT engine, so that the node can publish diagnostics during the build.

        Raises:
            UserError: The model cannot be read.
            Cancelled: `stop` was set.
        """
        self.loader = BackgroundLoader(model_name, self._get_detector_options(), None)
        while not self.loader.is_done:
            if stop.is_set():
                raise Cancelled
            time.sleep(_LOADER_POLL_PERIOD_S)
        self.switch_to_loaded_model()

    def begin_model_change(self, model_name: str) -> None:
        """Start loading and warming up `model_name` in the background, and cancel any load in progress."""
        frame_sizes_wh = list(dict.fromkeys(channel.frame_wh for channel in self._channels if channel.frame_wh))
        self.loader = BackgroundLoader(model_name, self._get_detector_options(), frame_sizes_wh, replaces=self.loader)

    def switch_to_loaded_model(self) -> None:
        """Replace the current model with that of `loader`, which must be done.

        Raises:
            UserError: The load has failed, or the new model lacks a class that a setting names. The current model
                stays in use.
        """
        loader = self.loader
        assert loader is not None
        self.loader = None
        detector = loader.get_detector()
        try:
            # The settings may have changed during the load.
            detector.postprocess_settings = self._postprocess_settings
        except UserError:
            detector.close()
            raise
        self.unload_model()
        self.detector = detector
        self.model_name = loader.model
        self._detector_stop = loader.stop
        self._pipeline = Pipeline(
            detector,
            self._on_result,
            live=True,
            decode=self._decode_frame,
            on_bad_frame=self._on_bad_frame,
            **self._pipeline_options,
        )

    def submit_frame(self, camera_index: int, message: Any) -> None:
        """Submit the image `message` of `camera_index` to the pipeline, or discard it if no model is loaded.

        Thread-safe.
        """
        # A concurrent model change cancels the pipeline.
        with suppress(Cancelled):
            if pipeline := self._pipeline:
                # Without a stamp, the pipeline uses the time of arrival.
                pipeline.submit((camera_index, message), camera_index, get_stamp_ns(message.header) / 1e9 or None)

    def get_camera_statistics(self, camera_index: int) -> PipelineStatistics:
        """Return the statistics of the camera at `camera_index`, summed over all models since the node started."""
        current = self._pipeline.get_camera_statistics(camera_index) if self._pipeline else PipelineStatistics()
        return self._closed_pipeline_statistics[camera_index] + current

    def has_pending_frames(self) -> bool:
        """Return whether a submitted frame is still in the pipeline."""
        return any(count_pending_frames(self.get_camera_statistics(index)) for index in range(len(self._channels)))

    def raise_if_failed(self) -> None:
        """Re-raise the exception that ended a pipeline thread, if any."""
        if self._pipeline:
            self._pipeline.raise_if_failed()

    def unload_model(self) -> None:
        """Stop the pipeline and free the model. Raise TimeoutError if that takes longer than `STALL_TIMEOUT_S`."""
        if not self.close(STALL_TIMEOUT_S):
            raise TimeoutError(
                f"Cannot unload the model {self.model_name}: its threads did not stop within {STALL_TIMEOUT_S:g} s."
            )

    def close(self, timeout_s: float) -> bool:
        """Cancel any load, stop the pipeline and free the model. Return whether all threads exited in `timeout_s`."""
        self._detector_stop.set()
        loader = self.loader
        self.loader = None
        has_loader_stopped = loader is None or loader.cancel(timeout_s / 2)
        if self._pipeline and self.detector:
            if not self._pipeline.stop(timeout_s / 2 if loader else timeout_s):
                return False
            self._closed_pipeline_statistics = [
                _count_pending_as_dropped(self.get_camera_statistics(camera_index))
                for camera_index in range(len(self._channels))
            ]
            self.detector.close()
        self._pipeline = None
        self.detector = None
        return has_loader_stopped

    def _decode_frame(self, frame: _CameraFrame) -> LazyImage:
        camera_index, message = frame
        return self._channels[camera_index].decode_image(message)

    def _on_bad_frame(self, frame: _CameraFrame, error: BadFrame) -> None:
        camera_index, _ = frame
        self._channels[camera_index].report_bad_frame(error)

    def _get_detector_options(self) -> dict[str, Any]:
        settings = {**asdict(self._postprocess_settings), **asdict(self._backend_settings)}
        return {**settings, "camera_count": len(self._channels)}


def _count_pending_as_dropped(statistics: PipelineStatistics) -> PipelineStatistics:
    return replace(statistics, dropped=statistics.dropped + count_pending_frames(statistics))
