"""The detector node: subscribes to images or captures a source, and publishes Detection2DArray."""

from __future__ import annotations

import threading
import time
from functools import partial
from typing import Any, Callable

import cv2
from rclpy.parameter import Parameter
from std_srvs.srv import SetBool

from edgeyolo_core.common.detector_settings import BackendSettings, IntervalSettings, MaskSettings, PostprocessSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.inference.masking.mask import load_camera_masks
from edgeyolo_core.inference.pipeline.pipeline import PipelineResult
from edgeyolo_core.model_zoo.registry import STARTER_FILE, check_model_exists
from edgeyolo_core.tracking.tracker import TrackingSettings
from edgeyolo_ros.common.camera_names import CameraNamespaceSettings
from edgeyolo_ros.nodes.common.allocator import release_freed_memory
from edgeyolo_ros.nodes.common.detection_messages import check_message_layout
from edgeyolo_ros.nodes.common.diagnostics_publisher import DIAGNOSTICS_PERIOD_S, DiagnosticsPublisher
from edgeyolo_ros.nodes.common.frame_capture import EXIT_DELAY_S
from edgeyolo_ros.nodes.common.image_subscriber import ImageInputSettings
from edgeyolo_ros.nodes.common.parameters import add_settings_callback, declare_settings, warn_about_unknown_parameters
from edgeyolo_ros.nodes.common.runner import create_steady_timer
from edgeyolo_ros.nodes.common.source_settings import SourceSettings
from edgeyolo_ros.nodes.common.subscription_thread import SubscriptionThread
from edgeyolo_ros.nodes.detector.annotated_image_publisher import JpegSettings
from edgeyolo_ros.nodes.detector.annotator_client import AnnotatorClient
from edgeyolo_ros.nodes.detector.camera_channel import CameraChannel, RateLimitSettings
from edgeyolo_ros.nodes.detector.diagnostics import NodeState
from edgeyolo_ros.nodes.detector.lifecycle import ManagedNode
from edgeyolo_ros.nodes.detector.model_info import CLASS_NAMES_PARAMETER, ModelInfoPublisher
from edgeyolo_ros.nodes.detector.model_manager import ModelManager
from edgeyolo_ros.nodes.detector.settings import (
    ALL_SETTINGS,
    DYNAMIC_SETTINGS,
    LifecycleSettings,
    ModelSettings,
    TileSkippingSettings,
    validate_camera_topics,
)
from edgeyolo_ros.nodes.detector.source_input import SourceInput
from edgeyolo_ros.nodes.detector.topic_input import TopicInput

_SUBSCRIPTION_STOP_TIMEOUT_S = 0.3
_MODEL_STOP_TIMEOUT_S = 0.8
_CAPTURE_STOP_TIMEOUT_S = 0.4

SETTINGS = ALL_SETTINGS
NODE_CLASS = ManagedNode


class DetectorNode:
    """Connects one `CameraChannel` per camera to a shared `ModelManager`, and handles parameters and lifecycle.

    Args:
        node: The rclpy node that owns all topics, services and timers.
        stop: Cancels the loading of the model during the configure transition when set. The node sets it when
            all its cameras are sources that have ended.

    Raises:
        UserError: A parameter is invalid, a source cannot be opened or, with `autostart`, the model cannot be read.
    """

    def __init__(self, node: ManagedNode, stop: threading.Event) -> None:
        self._node = node
        self._stop = stop
        dynamic_settings: list[Any] = [
            declare_settings(node, settings_class, dynamic=True) for settings_class in DYNAMIC_SETTINGS
        ]
        backend_settings = declare_settings(node, BackendSettings)
        skip_tiles = declare_settings(node, TileSkippingSettings).skip_tiles
        tracking_settings = declare_settings(node, TrackingSettings)
        detect_interval = declare_settings(node, IntervalSettings).detect_interval
        camera_settings = declare_settings(node, CameraNamespaceSettings)
        input_settings = declare_settings(node, ImageInputSettings)
        sources = declare_settings(node, SourceSettings).split_by_camera(camera_settings.namespaces)
        masks = load_camera_masks(declare_settings(node, MaskSettings).mask, camera_settings.namespaces)
        lifecycle_settings = declare_settings(node, LifecycleSettings)
        warn_about_unknown_parameters(node, SETTINGS, output_names=[CLASS_NAMES_PARAMETER])
        validate_camera_topics(camera_settings, input_settings, node.get_namespace())
        check_message_layout()
        # OpenCV's thread pool would compete with inference for CPU cores.
        cv2.setNumThreads(1)

        self._subscription_thread = SubscriptionThread(node)
        self._annotator = AnnotatorClient(node)
        self._channels = []
        for camera_index, (namespace, source) in enumerate(zip(camera_settings.namespaces, sources)):
            create_input = (
                partial(SourceInput, node, input_settings, source, self._annotator)
                if source
                else partial(TopicInput, node, input_settings, self._subscription_thread)
            )
            submit_frame = partial(self._submit_frame, camera_index)
            self._channels.append(
                CameraChannel(
                    node, create_input, self._annotator, namespace, input_settings, detect_interval, submit_frame
                )
            )
        self._captures = [channel.input.capture for channel in self._channels if isinstance(channel.input, SourceInput)]
        # The trackers outlive a model's pipeline, so that no track id is reused after a model change.
        trackers = [tracker for _ in self._channels if (tracker := tracking_settings.create_tracker())]
        pipeline_options = {
            "skip_tiles": skip_tiles,
            "detect_interval": detect_interval,
            "trackers": trackers,
            "masks": masks,
        }
        self._model_manager = ModelManager(self._channels, backend_settings, pipeline_options, self._publish_result)
        self._model_info_publisher = ModelInfoPublisher(node)
        self._diagnostics_publisher = DiagnosticsPublisher(node)
        self._lifecycle_state = "unconfigured"
        self._enabled = True
        self._model_change_error = ""
        self._is_restoring_parameters = False
        self._apply_settings(set(), *dynamic_settings)
        add_settings_callback(node, dynamic_settings, self._apply_settings)
        node.create_service(SetBool, "enable", self._on_enable)
        create_steady_timer(node, DIAGNOSTICS_PERIOD_S, self._publish_diagnostics)
        transition_callbacks: dict[str, Callable[[], None]] = {
            "configure": self._load_model,
            "activate": partial(self._set_lifecycle_state, "active"),
            "deactivate": partial(self._set_lifecycle_state, "inactive"),
            "cleanup": partial(self._unload_model, "unconfigured"),
            "shutdown": partial(self._unload_model, "finalized"),
        }
        node.start_lifecycle(transition_callbacks, lifecycle_settings.autostart)
        # The threads start last, since `close` is not called if this constructor raises.
        self._subscription_thread.start()
        self._annotator.start()
        for capture in self._captures:
            capture.start()

    def process_pending_work(self) -> None:
        """Re-raise any error of a transition or a thread, and switch to a new model once it has loaded."""
        self._node.raise_if_failed()
        self._model_manager.raise_if_failed()
        self._subscription_thread.raise_if_failed()
        self._annotator.raise_if_failed()
        for capture in self._captures:
            capture.raise_if_failed()
        if self._model_manager.loader and self._model_manager.loader.is_done:
            self._finish_model_change()
            release_freed_memory()
        ended_count = sum(capture.has_ended for capture in self._captures)
        if ended_count == len(self._channels) and not self._model_manager.has_pending_frames():
            time.sleep(EXIT_DELAY_S)
            self._stop.set()

    def close(self) -> bool:
        """Stop all threads and the annotator process, and return whether the threads exited in time."""
        self._annotator.request_stop()
        for capture in self._captures:
            capture.request_stop()
        has_subscription_stopped = self._subscription_thread.close(_SUBSCRIPTION_STOP_TIMEOUT_S)
        has_model_stopped = self._model_manager.close(_MODEL_STOP_TIMEOUT_S)
        has_annotator_stopped = self._annotator.wait_until_stopped()
        have_captures_stopped = all(capture.wait_until_stopped(_CAPTURE_STOP_TIMEOUT_S) for capture in self._captures)
        return has_subscription_stopped and has_model_stopped and has_annotator_stopped and have_captures_stopped

    def _load_model(self) -> None:
        self._model_manager.load_model(self._requested_model, self._stop)
        self._on_model_loaded()
        self._set_lifecycle_state("inactive")

    def _unload_model(self, lifecycle_state: str) -> None:
        self._set_lifecycle_state(lifecycle_state)
        self._model_manager.unload_model()
        release_freed_memory()

    def _set_lifecycle_state(self, lifecycle_state: str) -> None:
        self._lifecycle_state = lifecycle_state
        self._update_inputs()

    def _update_inputs(self) -> None:
        for channel in self._channels:
            channel.input.enabled = self._enabled and self._lifecycle_state == "active"

    def _apply_settings(
        self,
        assigned_names: set[str],
        model_settings: ModelSettings,
        postprocess_settings: PostprocessSettings,
        rate_limit_settings: RateLimitSettings,
        jpeg_settings: JpegSettings,
    ) -> None:
        # An unchanged value of `model` also triggers a reload, since the file may have been replaced.
        is_model_requested = "model" in assigned_names and not self._is_restoring_parameters
        if is_model_requested:
            check_model_exists(model_settings.model)
        self._model_manager.set_postprocess_settings(
            postprocess_settings, is_model_changing=is_model_requested or self._model_manager.loader is not None
        )
        self._requested_model = model_settings.model
        # LabelInfo has one threshold, which no published score is below.
        self._min_threshold = min(
            [postprocess_settings.score_threshold, *dict(postprocess_settings.class_thresholds).values()]
        )
        self._has_default_max_detections = not postprocess_settings.max_detections
        for channel in self._channels:
            channel.apply_settings(rate_limit_settings, jpeg_settings)
        self._model_info_publisher.publish_label_info(self._min_threshold)
        if is_model_requested and self._model_manager.detector:
            self._model_manager.begin_model_change(model_settings.model)

    def _finish_model_change(self) -> None:
        manager = self._model_manager
        try:
            manager.switch_to_loaded_model()
        except UserError as error:
            self._model_change_error = (
                f"Cannot load the model {self._requested_model}, so {manager.model_name} remains in use. {error}"
            )
            self._node.get_logger().error(self._model_change_error)
            self._restore_model_parameters()
        else:
            self._on_model_loaded()
            self._node.get_logger().info(f"The model is now {manager.model_name}.")

    def _restore_model_parameters(self) -> None:
        """Reset the `model`, `classes` and `class_thresholds` parameters to the loaded model's values."""
        detector = self._model_manager.detector
        assert detector is not None
        settings = detector.postprocess_settings
        parameters = [
            Parameter("model", value=self._model_manager.model_name),
            Parameter("classes", value=list(settings.classes) or [""]),
            Parameter(
                "class_thresholds", value=[f"{name}={score}" for name, score in settings.class_thresholds] or [""]
            ),
        ]
        self._is_restoring_parameters = True
        self._node.set_parameters_atomically(parameters)
        self._is_restoring_parameters = False

    def _on_model_loaded(self) -> None:
        assert self._model_manager.detector is not None
        model = self._model_manager.detector.model
        self._model_change_error = ""
        self._model_info_publisher.publish_model_info(model.info, self._min_threshold)
        if model.path == STARTER_FILE:
            self._node.get_logger().info(
                "The starter model detects people only. For COCO's 80 classes, set model:=yolox-nano."
            )

    def _submit_frame(self, camera_index: int, message: Any) -> None:
        self._model_manager.submit_frame(camera_index, message)

    def _publish_result(self, result: PipelineResult[Any]) -> None:
        if self._lifecycle_state != "active":
            return
        _, message = result.frame
        self._channels[result.camera].publish_detections(message.header, result.lazy_image, result.detections)

    def _on_enable(self, request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
        self._enabled = request.data
        self._update_inputs()
        response.success = True
        response.message = "enabled" if request.data else "disabled"
        return response

    def _publish_diagnostics(self) -> None:
        manager = self._model_manager
        backend = manager.detector.backend if manager.detector else None
        node_state = NodeState(
            lifecycle_state=self._lifecycle_state,
            backend=backend,
            model_name=manager.model_name,
            next_model_name=manager.loader.model if manager.loader else "",
            model_change_error=self._model_change_error,
            has_default_max_detections=self._has_default_max_detections,
        )
        statuses = []
        for camera_index, channel in enumerate(self._channels):
            statistics = manager.get_camera_statistics(camera_index)
            level, state, values = channel.diagnostics.collect_status(statistics, node_state)
            hardware_id = backend.description if backend else ""
            status = self._diagnostics_publisher.create_status(level, state, values, channel.namespace, hardware_id)
            statuses.append(status)
        self._diagnostics_publisher.publish(statuses)


start_node = DetectorNode
