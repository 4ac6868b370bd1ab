"""The message types that `detect` adds to a bag, in the layout of each ROS distribution."""

from __future__ import annotations

from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from edgeyolo_core.ros_messages.fields import is_rectified_topic
from edgeyolo_core.streams.frames import BagMessageInfo

DETECTION_ARRAY_TYPE = "vision_msgs/msg/Detection2DArray"
CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"

_DETECTION_FIELDS = "std_msgs/Header header; ObjectHypothesisWithPose[] results; BoundingBox2D bbox"
_FOXY_DEFINITIONS = {
    "Detection2DArray": "std_msgs/Header header; Detection2D[] detections",
    "Detection2D": f"{_DETECTION_FIELDS}; sensor_msgs/Image source_img; bool is_tracking; string tracking_id",
    "ObjectHypothesisWithPose": "string id; float64 score; geometry_msgs/PoseWithCovariance pose",
    "BoundingBox2D": "geometry_msgs/Pose2D center; float64 size_x; float64 size_y",
}
_GALACTIC_DEFINITIONS = {
    **_FOXY_DEFINITIONS,
    "Detection2D": f"{_DETECTION_FIELDS}; string id",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis; geometry_msgs/PoseWithCovariance pose",
    "ObjectHypothesis": "string class_id; float64 score",
}
_HUMBLE_DEFINITIONS = {
    **_GALACTIC_DEFINITIONS,
    "BoundingBox2D": "Pose2D center; float64 size_x; float64 size_y",
    "Pose2D": "Point2D position; float64 theta",
    "Point2D": "float64 x; float64 y",
}
_DEFINITIONS_BY_DISTRO = {"foxy": _FOXY_DEFINITIONS, "galactic": _GALACTIC_DEFINITIONS, "humble": _HUMBLE_DEFINITIONS}


def create_typestore(distro: str) -> Any:
    """Return the rosbags typestore of `distro` ("foxy", "galactic" or "humble"), with vision_msgs registered."""
    typestore = get_typestore(Stores[f"ROS2_{distro.upper()}"])
    for name, fields in _DEFINITIONS_BY_DISTRO[distro].items():
        typestore.register(get_types_from_msg(fields.replace("; ", "\n"), f"vision_msgs/msg/{name}"))
    return typestore


def serialize_image_size(typestore: Any, image_info: BagMessageInfo, size_wh: tuple[int, int]) -> bytes:
    """Return the CDR bytes of the CameraInfo that the detector node publishes on `image_size` for this image.

    `image_info` has the image's stamp and frame id, and `size_wh` its size in pixels. `typestore` defines the message
    types.
    """
    types = typestore.types
    stamp = types["builtin_interfaces/msg/Time"](*divmod(image_info.stamp_ns, 10**9))
    info = types[CAMERA_INFO_TYPE](
        header=types["std_msgs/msg/Header"](stamp, image_info.frame_id),
        width=size_wh[0],
        height=size_wh[1],
        distortion_model="",
        d=np.zeros(0),
        k=np.zeros(9),
        r=np.zeros(9),
        p=np.zeros(12),
        binning_x=0,
        binning_y=0,
        roi=types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, do_rectify=is_rectified_topic(image_info.topic)),
    )
    return bytes(typestore.serialize_cdr(info, CAMERA_INFO_TYPE))
