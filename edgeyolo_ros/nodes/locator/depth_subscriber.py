"""Subscribes to depth images, and selects the one that matches the stamp of a detector image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Header

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.common.settings import BOOLEAN, Settings, define_setting, require_choice, require_number
from edgeyolo_core.imaging.compressed_depth import decode_depth_message
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.depth import DEFAULT_DEPTH_STD_FRACTION
from edgeyolo_core.localization.sample_buffer import SampleBuffer
from edgeyolo_core.localization.time_synchronization import (
    MessagePending,
    find_neighbors,
    get_stamp_s,
    select_nearest_sample,
)
from edgeyolo_ros.nodes.common.image_subscriber import ImageInputSettings, ImageSubscriber
from edgeyolo_ros.nodes.common.image_transports import DEPTH_TRANSPORTS
from edgeyolo_ros.nodes.locator.camera_info_subscriber import CameraInfoSubscriber, are_different_frames

# The buffer must cover the detector's latency.
_BUFFER_DURATION_S = 2.0
_MAX_BUFFERED_IMAGES = 90
_MAX_CAMERA_OFFSET_M = 0.002
_SKEW_HINT = "If the two streams are only unsynchronized, increase max_skew_s."
_REGISTRATION_HINT = "Use the driver's aligned depth topic or, if this is that topic, set any_depth_frame to true."


@dataclass(frozen=True)
class DepthSettings(Settings):
    """Parameters of the locator's depth input."""

    depth_transport: str = define_setting(
        "auto",
        require_choice("auto", *DEPTH_TRANSPORTS),
        "Transport of `depth`; auto uses depth/compressedDepth if the raw topic has no publisher.",
    )
    any_depth_frame: bool = define_setting(
        False, BOOLEAN, "Treat the depth image as registered even if its frame_id differs from the image's."
    )
    depth_std_fraction: float = define_setting(
        DEFAULT_DEPTH_STD_FRACTION, require_number(0, 1), "Standard deviation of the depth, as a fraction of it."
    )


class DepthSubscriber:
    """Buffers the topics `depth` and `depth_info`. A depth image matches a stamp that is within `max_skew_s`."""

    def __init__(self, node: Node, settings: DepthSettings, max_skew_s: float) -> None:
        self._node = node
        self._settings = settings
        self._max_skew_s = max_skew_s
        self._buffer: SampleBuffer[Any] = SampleBuffer(_BUFFER_DURATION_S, _MAX_BUFFERED_IMAGES)
        transports = DEPTH_TRANSPORTS if settings.depth_transport == "auto" else [settings.depth_transport]
        self.image_subscriber = ImageSubscriber(
            node, ImageInputSettings(image_topic="depth"), self._on_depth, transports=transports
        )
        self._depth_info_subscriber = CameraInfoSubscriber(node, "depth_info")

    def get_depth(
        self,
        image_header: Header,
        image_model: CameraModel,
        calibrated_model: CameraModel,
        rectified: bool,
        may_wait: bool,
    ) -> tuple[np.ndarray, float, CameraModel]:
        """Return the values, the meters per unit and the camera model of the depth image nearest to a stamp.

        Args:
            image_header: The header of the detector's image.
            image_model: The camera model at the resolution of the detector's image.
            calibrated_model: The camera model at the resolution of its CameraInfo.
            rectified: Whether the images are rectified.
            may_wait: Whether the caller can retry later.

        Raises:
            MessagePending: `may_wait` is true, and a better match or `depth_info` may still arrive.
            BadFrame: No depth image matches, or it is malformed, unregistered or uncalibrated.
        """
        description = f"depth image on {self.image_subscriber.topic}"
        neighbors = find_neighbors(self._buffer, image_header, may_wait, self._max_skew_s, description)
        depth = select_nearest_sample(neighbors, may_wait, self._max_skew_s, description, _SKEW_HINT)
        if not self._settings.any_depth_frame:
            self._check_registration(image_header, depth.header, image_model, rectified, may_wait)
        values, meters_per_unit = decode_depth_message(depth)
        depth_wh = (values.shape[1], values.shape[0])
        depth_model = self._select_depth_model(
            depth.header, depth_wh, image_model, calibrated_model, rectified, may_wait
        )
        return values, meters_per_unit, depth_model

    def _check_registration(
        self, image_header: Header, depth_header: Header, image_model: CameraModel, rectified: bool, may_wait: bool
    ) -> None:
        if are_different_frames(image_header, depth_header):
            raise BadFrame(
                f"{self.image_subscriber.topic} is in the frame {depth_header.frame_id}, but the image is in "
                f"{image_header.frame_id}, so it is not registered. {_REGISTRATION_HINT}"
            )
        # Both cameras of a stereo pair have the first one's frame_id, so only P identifies the depth image's camera.
        if not image_model.pose.position.any():
            return
        depth_info = self._depth_info_subscriber
        if depth_info.has_message:
            depth_model = depth_info.get_camera_model(depth_header, rectified, may_wait)
            offset_m = np.linalg.norm(depth_model.pose.position - image_model.pose.position)
            if offset_m > _MAX_CAMERA_OFFSET_M:
                raise BadFrame(
                    f"P on {depth_info.topic} is for a camera {offset_m:.3f} m from the image's, so it is not "
                    f"registered. {_REGISTRATION_HINT}"
                )
        elif may_wait and self._node.count_publishers(depth_info.topic):
            raise MessagePending

    def _select_depth_model(
        self,
        depth_header: Header,
        depth_wh: tuple[int, int],
        image_model: CameraModel,
        calibrated_model: CameraModel,
        rectified: bool,
        may_wait: bool,
    ) -> CameraModel:
        for camera_model in (image_model, calibrated_model):
            if camera_model.size_wh == depth_wh:
                return camera_model
        size_mismatch = (
            f"{self.image_subscriber.topic} is {depth_wh[0]}x{depth_wh[1]}, but the image is {image_model.size_text}."
        )
        error_prefix = f"{size_mismatch} The depth image therefore needs its own CameraInfo. "
        depth_model = self._depth_info_subscriber.get_camera_model(depth_header, rectified, may_wait, error_prefix)
        if depth_model.size_wh != depth_wh:
            raise BadFrame(
                f"{size_mismatch} {self._depth_info_subscriber.topic} is for {depth_model.size_text}, which does not "
                "match the depth image."
            )
        return depth_model

    def _on_depth(self, depth: Any) -> None:
        self._buffer.add_sample(get_stamp_s(depth.header), depth)
