"""Copy a GStreamer sample to an image that is converted to BGR on demand."""

from __future__ import annotations

import ctypes
from ctypes import byref
from typing import Any

import cv2
import numpy as np

from edgeyolo_core.common.dependencies import is_installed
from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.image_header import check_image_size
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.live.gstreamer_library import MAP_READ, VideoFrame, VideoInfo, load_gstreamer

_PACKED_CHANNEL_COUNTS = {"BGR": 3, "BGRx": 4}
# From GstVideoColorMatrix to FFmpeg's AVColorSpace.
_COLOR_MATRICES = {2: 4, 3: 1, 4: 6, 5: 7, 6: 9}
_FULL_COLOR_RANGE = 1


class SampleConverter:
    """Converts the samples of the pipeline `name`, which must have one of `pixel_formats`.

    The pixels are copied, because a source stalls when the few buffers of its pool are all in use.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._gst = load_gstreamer()
        self.pixel_formats = tuple(_PACKED_CHANNEL_COUNTS)
        if is_installed("av"):
            from edgeyolo_core.streams.video.frame_converter import FrameConverter

            # Otherwise GStreamer converts every frame at full size, even those that are dropped.
            self.pixel_formats += ("I420", "NV12")
            self._frame_converter = FrameConverter(name)

    def create_lazy_image(self, sample: int) -> LazyImage:
        """Return the image of the GstSample at the address `sample`. Raise `BadFrame` if it is invalid or too large."""
        gst = self._gst
        info, frame = VideoInfo(), VideoFrame()
        if not (
            gst.gst_video_info_from_caps(byref(info), gst.gst_sample_get_caps(sample))
            and gst.gst_video_frame_map(byref(frame), byref(info), gst.gst_sample_get_buffer(sample), MAP_READ)
        ):
            raise BadFrame(f"{self._name} gave a buffer that does not match its caps.")
        try:
            check_image_size(info.width, info.height, self._name)
            pixel_format = gst.gst_video_format_to_string(info.format_info[0]).decode()
            if pixel_format not in _PACKED_CHANNEL_COUNTS:
                return self._frame_converter.create_lazy_image(_copy_yuv_frame(frame, pixel_format))
            pixels = _view_plane(frame, 0, info.width, info.height, _PACKED_CHANNEL_COUNTS[pixel_format])
            return LazyImage.from_image(
                pixels.copy() if pixel_format == "BGR" else cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR)
            )
        finally:
            gst.gst_video_frame_unmap(byref(frame))


def _copy_yuv_frame(frame: VideoFrame, pixel_format: str) -> Any:
    import av

    copy: Any = av.VideoFrame(frame.info.width, frame.info.height, "yuv420p")
    copy.colorspace = _COLOR_MATRICES.get(frame.info.color_matrix, 2)
    copy.color_range = 2 if frame.info.color_range == _FULL_COLOR_RANGE else 1
    for index, plane in enumerate(copy.planes):
        target = np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
        if pixel_format == "NV12" and index:
            cv2.extractChannel(_view_plane(frame, 1, plane.width, plane.height, 2), index - 1, target)
        else:
            target[:] = _view_plane(frame, index, plane.width, plane.height, 1)[..., 0]
    return copy


def _view_plane(frame: VideoFrame, index: int, width: int, height: int, channel_count: int) -> np.ndarray:
    stride = frame.info.stride[index]
    memory = (ctypes.c_uint8 * (stride * (height - 1) + width * channel_count)).from_address(frame.data[index])
    return np.ndarray((height, width, channel_count), np.uint8, memory, strides=(stride, channel_count, 1))
