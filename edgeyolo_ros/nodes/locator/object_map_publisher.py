"""Keeps the locator's object map, publishes it, and writes it to `map_file`."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Sequence

import numpy as np
from rclpy.node import Node
from rclpy.qos import QoSDurabilityPolicy, QoSProfile
from std_msgs.msg import Header
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import MarkerArray

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.ground_locator import GroundResult
from edgeyolo_core.localization.size_priors import SizePriors
from edgeyolo_core.ros_messages.detection_cdr import DetectionLabel
from edgeyolo_core.ros_messages.fields import get_stamp_ns
from edgeyolo_core.structures.detections_3d import Detections3D
from edgeyolo_core.survey.features import compute_score
from edgeyolo_core.survey.map_file import MapFile, lock_map_file
from edgeyolo_core.survey.object_map import MapSettings, ObjectMap
from edgeyolo_core.survey.records import LocatedFrame
from edgeyolo_ros.nodes.common.detection_messages import serialize_detection_3d_array
from edgeyolo_ros.nodes.common.diagnostics_publisher import LOG_THROTTLE_PERIOD_S
from edgeyolo_ros.nodes.common.runner import create_steady_timer
from edgeyolo_ros.nodes.locator.markers import serialize_marker_array

_PUBLISH_PERIOD_S = 1.0
_WRITE_PERIOD_S = 2.0
# About 10 Hz. More frames add only CPU time, since they share their pose error.
_MIN_FRAME_INTERVAL_S = 0.09


class ObjectMapPublisher:
    """Fuses located frames into an `ObjectMap`, and publishes it on `objects` and `objects/markers` of `node`.

    Raises:
        UserError: `settings.map_file` is not a map, is in use, or cannot be written.
    """

    def __init__(self, node: Node, settings: MapSettings, size_priors: SizePriors = ()) -> None:
        self._node = node
        self._file: MapFile | None = None
        if settings.map_file:
            path = expand_user_path(settings.map_file)
            self._lock_file = lock_map_file(path)
            self._file = MapFile(path)
            node.get_logger().info(f"The map file {path} has {len(self._file.earlier_objects)} objects.")
            create_steady_timer(node, _WRITE_PERIOD_S, self._start_writing)
        self._map = ObjectMap(settings.max_objects, self._file.earlier_objects if self._file else None, size_priors)
        self._header = Header()
        self._frame_time_s = -np.inf
        # The state of the map that each output has.
        self._published_objects = self._marked_objects = self._written_objects = self._map.objects
        # An fsync can take seconds on an SD card.
        self._writer = ThreadPoolExecutor(1, "map_file")
        self._write_result: Future[None] | None = None
        self._write_error = ""
        latched_qos = QoSProfile(depth=1, durability=QoSDurabilityPolicy.TRANSIENT_LOCAL)
        self._objects_publisher = node.create_publisher(Detection3DArray, "objects", latched_qos)
        self._marker_publisher = node.create_publisher(MarkerArray, "objects/markers", latched_qos)
        create_steady_timer(node, _PUBLISH_PERIOD_S, self._publish_objects)

    @property
    def object_count(self) -> int:
        """The number of mapped objects."""
        return len(self._map.objects)

    @property
    def error(self) -> str:
        """Why the map or its file is incomplete, or an empty string."""
        if self._write_error:
            return self._write_error
        if self._map.is_full:
            return "The map is full, so new objects are not added. Restart with a larger max_objects."
        if self._file and (count := np.count_nonzero(self._map.objects["geodetic_weight"] == 0)):
            return f"{count} object(s) were seen only without a valid fix, so {self._file.path} omits them."
        return ""

    def add_frame(
        self,
        header: Header,
        labels: Sequence[DetectionLabel],
        xyxy: np.ndarray,
        camera: CameraModel,
        ground: GroundResult,
    ) -> None:
        """Add one frame to the map, unless it follows the previous one within `_MIN_FRAME_INTERVAL_S`.

        Args:
            header: The image's stamp and the world frame.
            labels: The class and score of each box.
            xyxy: The (n, 4) boxes in pixels.
            camera: The camera model of the image.
            ground: The localization of the boxes.
        """
        # Without stamps, as is allowed for a fixed camera, the arrival time orders the frames.
        time_s = (get_stamp_ns(header) or self._node.get_clock().now().nanoseconds) / 1e9
        if 0 <= time_s - self._frame_time_s < _MIN_FRAME_INTERVAL_S:
            return
        self._frame_time_s = time_s
        names, scores = [label.class_name for label in labels], np.array([label.score for label in labels])
        self._map.add_frame(LocatedFrame(time_s, names, scores, xyxy, camera, ground), header.frame_id)
        self._header = header

    def close(self) -> None:
        """Write the final state of the map."""
        self._writer.shutdown()
        if self._file:
            self._map.end_tracklets()
            self._write_objects(self._file, self._map.objects)
            self._lock_file.close()

    def _publish_objects(self) -> None:
        objects = self._map.objects
        needs_markers = objects is not self._marked_objects and self._marker_publisher.get_subscription_count()
        if objects is self._published_objects and not needs_markers:
            return
        labels = [DetectionLabel(item["class_name"], compute_score(item), str(item["id"])) for item in objects]
        position, size, covariance = objects["position"], objects["size"], objects["covariance"]
        center = position + size * (0, 0, 0.5)
        detections = Detections3D(position, center, size, objects["yaw"], covariance, covariance)
        if objects is not self._published_objects:
            self._objects_publisher.publish(serialize_detection_3d_array(labels, detections, self._header))
            self._published_objects = objects
        if needs_markers:
            # RViz draws a marker with stamp 0 at the latest transform, however old the map is. Lifetime 0 is unlimited.
            header = Header(frame_id=self._header.frame_id)
            self._marker_publisher.publish(serialize_marker_array(labels, detections, header, 0.0, True))
            self._marked_objects = objects

    def _start_writing(self) -> None:
        if self._write_result and not self._write_result.done():
            return
        if self._write_result:
            self._write_result.result()
        if self._file and self._map.objects is not self._written_objects:
            self._write_result = self._writer.submit(self._write_objects, self._file, self._map.objects)

    def _write_objects(self, file: MapFile, objects: np.ndarray) -> None:
        try:
            file.write_objects(objects)
        except UserError as error:
            self._write_error = str(error)
            self._node.get_logger().error(self._write_error, throttle_duration_sec=LOG_THROTTLE_PERIOD_S)
        else:
            self._written_objects, self._write_error = objects, ""
