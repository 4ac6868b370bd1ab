"""Publishes the loaded model's metadata on `vision_info`, on `label_info` and in the `class_names` parameter."""

from __future__ import annotations

from typing import Any

from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import QoSDurabilityPolicy, QoSProfile
from std_msgs.msg import Header
from vision_msgs.msg import VisionInfo

from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_ros.nodes.common.detection_messages import LabelInfo, create_label_info
from edgeyolo_ros.nodes.common.diagnostics_publisher import get_fully_qualified_name

CLASS_NAMES_PARAMETER = "class_names"


class ModelInfoPublisher:
    """Owns the latched topics `vision_info` and `label_info` of `node`, and its output parameter `class_names`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._class_names = [""]
        # Incremented for each model, so it is negative until the first has loaded.
        self._database_version = -1
        latched_qos = QoSProfile(depth=1, durability=QoSDurabilityPolicy.TRANSIENT_LOCAL)
        self._label_info_publisher = node.create_publisher(LabelInfo, "label_info", latched_qos) if LabelInfo else None
        self._vision_info_publisher = node.create_publisher(VisionInfo, "vision_info", latched_qos)
        # vision_msgs has no LabelInfo before 4.1, so the names are also in a parameter that VisionInfo points to.
        descriptor = ParameterDescriptor(description="Class names of the loaded model. Output only.")
        node.declare_parameter(CLASS_NAMES_PARAMETER, self._class_names, descriptor, ignore_override=True)
        node.add_on_set_parameters_callback(self._reject_class_names_change)

    def publish_model_info(self, model_info: ModelInfo, score_threshold: float) -> None:
        """Update both topics and `class_names` from the loaded model's `model_info` and `score_threshold`."""
        self._class_names = list(model_info.classes)
        self._database_version += 1
        self._node.set_parameters([Parameter(CLASS_NAMES_PARAMETER, value=self._class_names)])
        vision_info = VisionInfo(
            header=self._create_header(),
            method=model_info.origin,
            database_location=f"{get_fully_qualified_name(self._node)}/{CLASS_NAMES_PARAMETER}",
            database_version=self._database_version,
        )
        self._vision_info_publisher.publish(vision_info)
        self.publish_label_info(score_threshold)

    def publish_label_info(self, score_threshold: float) -> None:
        """Publish the class names with `score_threshold`, if a model has loaded and vision_msgs has LabelInfo."""
        if self._label_info_publisher and self._database_version >= 0:
            label_info = create_label_info(tuple(self._class_names), score_threshold, self._create_header())
            self._label_info_publisher.publish(label_info)

    def _create_header(self) -> Header:
        return Header(stamp=self._node.get_clock().now().to_msg())

    def _reject_class_names_change(self, parameters: list[Any]) -> SetParametersResult:
        for parameter in parameters:
            if parameter.name == CLASS_NAMES_PARAMETER and parameter.value != self._class_names:
                reason = f"{CLASS_NAMES_PARAMETER} is read-only. To filter detections by class, set `classes`."
                return SetParametersResult(successful=False, reason=reason)
        return SetParametersResult(successful=True)
