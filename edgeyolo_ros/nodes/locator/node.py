"""The locator node: subscribes to Detection2DArray, and publishes Detection3DArray and RViz markers."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Callable, NamedTuple

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray
from visualization_msgs.msg import MarkerArray

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.common.settings import BOOLEAN, Settings, define_setting, require_choice, require_number
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.depth import locate_boxes_in_depth
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.localization.time_synchronization import MessagePending, StampValidator
from edgeyolo_core.structures.detections_3d import Detections3D
from edgeyolo_core.survey.keyframe_filter import KeyframeFilter
from edgeyolo_core.survey.object_map import MapSettings
from edgeyolo_ros.nodes.common.detection_messages import (
    ReceivedDetections,
    check_message_layout,
    parse_detection_array,
    serialize_detection_3d_array,
)
from edgeyolo_ros.nodes.common.diagnostics_publisher import (
    DIAGNOSTICS_PERIOD_S,
    LOG_THROTTLE_PERIOD_S,
    OK,
    WARN,
    DiagnosticsPublisher,
)
from edgeyolo_ros.nodes.common.image_subscriber import PUBLISHER_POLL_PERIOD_S
from edgeyolo_ros.nodes.common.parameters import add_settings_callback, declare_settings, warn_about_unknown_parameters
from edgeyolo_ros.nodes.common.runner import create_steady_timer
from edgeyolo_ros.nodes.locator.camera_info_subscriber import CameraInfoSubscriber
from edgeyolo_ros.nodes.locator.depth_subscriber import DepthSettings, DepthSubscriber
from edgeyolo_ros.nodes.locator.ground_inputs import GroundInputs
from edgeyolo_ros.nodes.locator.image_size_subscriber import ImageSizeSubscriber
from edgeyolo_ros.nodes.locator.markers import serialize_marker_array
from edgeyolo_ros.nodes.locator.object_map_publisher import ObjectMapPublisher

_WAKEUP_PERIOD_S = 0.02
# With detect_interval, the frames that waited for a keyframe arrive in a burst.
_DETECTIONS_QUEUE_DEPTH = 64


@dataclass(frozen=True)
class LocatorSettings(Settings):
    """Parameters of the locator node, apart from those of its depth and ground modes."""

    mode: str = define_setting(
        "depth",
        require_choice("depth", "ground"),
        "depth uses a registered depth image; ground intersects camera rays with a horizontal ground plane.",
    )
    rectified: bool = define_setting(
        False, BOOLEAN, "Treat the detector's image as rectified, regardless of its topic name."
    )
    own_optical_frame: bool = define_setting(
        False, BOOLEAN, "CameraInfo's frame_id is this camera's own optical frame, so Tx and Ty in P are ignored."
    )
    wait_s: float = define_setting(
        0.3, require_number(0, 10), "Timeout for the image size, depth image or pose that matches the detections."
    )
    marker_lifetime_s: float = define_setting(1.0, require_number(0.01, 3600), "Lifetime of the RViz markers.")


SETTINGS = (LocatorSettings, DepthSettings, GroundSettings, MapSettings)


class _PendingDetections(NamedTuple):
    message: ReceivedDetections
    deadline_s: float
    stamp_error: BadFrame | None
    is_keyframe: bool


class _FrameResult(NamedTuple):
    detections: Detections3D
    # Runs after the detections are published, so that it does not add to their latency.
    update_map: Callable[[], None] | None = None


class LocatorNode:
    """Publishes one Detection3DArray per Detection2DArray, in order, after waiting up to `wait_s` for its other inputs.

    In ground mode it also keeps the object map. `stop` is unused.

    Raises:
        UserError: A parameter or `map_file` is invalid, the vision_msgs layout is unsupported, or `pose_source` is tf
            and tf2_ros is not installed.
    """

    def __init__(self, node: Node, stop: threading.Event) -> None:
        check_message_layout()
        self._node = node
        self._settings = settings = declare_settings(node, LocatorSettings)
        self._depth_settings = declare_settings(node, DepthSettings)
        self._ground_settings = ground_settings = declare_settings(node, GroundSettings, dynamic=["ground_z_m"])
        map_settings = declare_settings(node, MapSettings)
        warn_about_unknown_parameters(node, SETTINGS)
        self._is_ground_mode = settings.mode == "ground"
        self._needs_stamps = not (self._is_ground_mode and ground_settings.pose_source == "fixed")
        # The mount_* extrinsics are the pose of the camera itself, not that of its frame_id.
        uses_extrinsics = self._is_ground_mode and ground_settings.pose_source != "tf"
        self._camera_info_subscriber = CameraInfoSubscriber(
            node, "camera_info", in_camera_frame=settings.own_optical_frame or uses_extrinsics
        )
        self._map: ObjectMapPublisher | None = None
        if self._is_ground_mode:
            self._ground_inputs = GroundInputs(node, ground_settings, uses_fix=bool(map_settings.map_file))
            self._map = ObjectMapPublisher(node, map_settings, ground_settings.size_priors)
            create_steady_timer(node, PUBLISHER_POLL_PERIOD_S, self._ground_inputs.poll_publishers)
            add_settings_callback(node, [ground_settings], self._on_ground_settings)
        elif map_settings.map_file:
            raise UserError(f"map_file is {map_settings.map_file!r}, but mode is depth. Set mode to ground.")
        else:
            self._depth_subscriber = DepthSubscriber(node, self._depth_settings, ground_settings.max_skew_s)
            create_steady_timer(node, PUBLISHER_POLL_PERIOD_S, self._depth_subscriber.image_subscriber.poll_publishers)

        self._detections_3d_publisher = node.create_publisher(Detection3DArray, "detections_3d", 10)
        self._marker_publisher = node.create_publisher(MarkerArray, "detections_3d/markers", 10)
        self._pending: deque[_PendingDetections] = deque()
        subscription = node.create_subscription(
            Detection2DArray, "detections", self._on_detections, _DETECTIONS_QUEUE_DEPTH, raw=True
        )
        self._detections_topic = subscription.topic_name
        self._stamp_validator = StampValidator(self._detections_topic)
        self._keyframe_filter = KeyframeFilter()
        self._image_size_subscriber = ImageSizeSubscriber(node, self._detections_topic)
        create_steady_timer(node, PUBLISHER_POLL_PERIOD_S, self._image_size_subscriber.poll_detectors)
        self._counters = dict.fromkeys(("frames", "failed_frames", "objects", "located"), 0)
        self._last_frame_error = self._georeference_error = ""
        self._georeference_status = ""
        self._diagnostics_publisher = DiagnosticsPublisher(node)
        create_steady_timer(node, DIAGNOSTICS_PERIOD_S, self._publish_diagnostics)
        # This timer only wakes the executor, so that pending detections time out even if no message arrives.
        self._wakeup_timer = create_steady_timer(node, _WAKEUP_PERIOD_S, lambda: None)

    def process_pending_work(self) -> None:
        """Publish the results of the pending detections whose inputs have arrived or timed out.

        The runner calls this after every callback, since any callback may have delivered a missing input.
        """
        while self._pending:
            message, deadline_s, stamp_error, is_keyframe = self._pending[0]
            try:
                if stamp_error:
                    raise stamp_error
                result = self._locate_detections(message, may_wait=time.monotonic() < deadline_s)
            except MessagePending:
                if self._wakeup_timer.is_canceled():
                    self._wakeup_timer.reset()
                return
            except BadFrame as error:
                self._report_failed_frame(error)
                result = _FrameResult(Detections3D.create_unlocated(len(message.labels)))
            self._pending.popleft()
            self._publish_result(message, result.detections)
            if result.update_map and is_keyframe:
                result.update_map()
        self._wakeup_timer.cancel()

    def close(self) -> bool:
        """Write the map, and return True once its writer thread has exited."""
        if self._map:
            self._map.close()
        return True

    def _on_ground_settings(self, assigned_names: set[str], settings: GroundSettings) -> None:
        self._ground_inputs.locator.ground_z_m = settings.ground_z_m

    def _report_failed_frame(self, error: BadFrame) -> None:
        self._last_frame_error = str(error)
        self._counters["failed_frames"] += 1
        self._node.get_logger().warning(f"No positions: {error}", throttle_duration_sec=LOG_THROTTLE_PERIOD_S)

    def _on_detections(self, content: bytes) -> None:
        try:
            message = parse_detection_array(content)
        except BadFrame as error:
            self._report_failed_frame(error)
            return
        stamp_error = self._stamp_validator.find_error(message) if self._needs_stamps else None
        deadline_s = time.monotonic() + self._settings.wait_s
        is_keyframe = self._keyframe_filter.accept_frame(message.flow_variances)
        self._pending.append(_PendingDetections(message, deadline_s, stamp_error, is_keyframe))

    def _locate_detections(self, message: ReceivedDetections, may_wait: bool) -> _FrameResult:
        settings = self._settings
        header = message.header
        geometry = self._image_size_subscriber.get_geometry(header, may_wait)
        rectified = settings.rectified or geometry.is_rectified
        calibrated_model = self._camera_info_subscriber.get_camera_model(header, rectified, may_wait)
        image_model = calibrated_model.scale_to(geometry.size_wh or calibrated_model.size_wh)
        if self._is_ground_mode:
            return self._locate_on_ground(message, image_model, may_wait)
        depth_values, meters_per_unit, depth_model = self._depth_subscriber.get_depth(
            header, image_model, calibrated_model, rectified, may_wait
        )
        xyxy = self._extract_boxes(message, image_model)
        std_fractions = (self._ground_settings.box_std_fraction, self._depth_settings.depth_std_fraction)
        flow_variances = np.array(message.flow_variances)
        depth = (depth_values, meters_per_unit, depth_model)
        return _FrameResult(locate_boxes_in_depth(xyxy, image_model, *depth, *std_fractions, flow_variances))

    def _locate_on_ground(self, message: ReceivedDetections, image_model: CameraModel, may_wait: bool) -> _FrameResult:
        xyxy = self._extract_boxes(message, image_model)
        class_names = [label.class_name for label in message.labels]
        result = self._ground_inputs.locator.locate_boxes(
            message.header, xyxy, class_names, image_model, may_wait, np.array(message.flow_variances)
        )
        if result.georeference_error and self._ground_inputs.uses_fix:
            self._georeference_error = result.georeference_error
            self._node.get_logger().warning(
                f"No geographic positions: {result.georeference_error}", throttle_duration_sec=LOG_THROTTLE_PERIOD_S
            )
        self._georeference_status = result.georeference_error or "ok"
        if self._map is None:
            return _FrameResult(result.detections)
        header = Header(stamp=message.header.stamp, frame_id=self._ground_inputs.locator.frame_id)
        update_map = partial(self._map.add_frame, header, message.labels, xyxy, image_model, result)
        return _FrameResult(result.detections, update_map)

    def _extract_boxes(self, message: ReceivedDetections, image_model: CameraModel) -> np.ndarray:
        xyxy = np.reshape(message.xyxy, (-1, 4))
        if not image_model.contains_boxes(xyxy):
            raise BadFrame(
                f"A bounding box on {self._detections_topic} lies outside the {image_model.size_text} image of "
                f"{self._camera_info_subscriber.topic}. Use the CameraInfo of the detector's input image."
            )
        return xyxy

    def _publish_result(self, message: ReceivedDetections, detections_3d: Detections3D) -> None:
        header = message.header
        if self._is_ground_mode:
            header = Header(stamp=header.stamp, frame_id=self._ground_inputs.locator.frame_id)
        labels = message.labels
        self._detections_3d_publisher.publish(serialize_detection_3d_array(labels, detections_3d, header))
        if self._marker_publisher.get_subscription_count():
            lifetime_s = self._settings.marker_lifetime_s
            markers = serialize_marker_array(labels, detections_3d, header, lifetime_s, self._is_ground_mode)
            self._marker_publisher.publish(markers)
        self._counters["frames"] += 1
        self._counters["objects"] += len(labels)
        self._counters["located"] += int(detections_3d.has_position.sum())

    def _publish_diagnostics(self) -> None:
        level, state, advice = self._evaluate_state()
        map_values = {"mapped": self._map.object_count, "georeference": self._georeference_status} if self._map else {}
        status = self._diagnostics_publisher.create_status(
            level, state, {**self._counters, **map_values, "advice": advice}
        )
        self._diagnostics_publisher.publish([status])
        self._last_frame_error = self._georeference_error = ""

    def _evaluate_state(self) -> tuple[bytes, str, str]:
        if not self._node.count_publishers(self._detections_topic):
            return WARN, "no publisher", f"{self._detections_topic} has 0 publishers. Remap `detections`."
        if self._last_frame_error:
            return WARN, "no positions", self._last_frame_error
        if self._georeference_error:
            return WARN, "no geographic positions", self._georeference_error
        if self._map and self._map.error:
            return WARN, "map incomplete", self._map.error
        return OK, "ok", ""


start_node = LocatorNode
