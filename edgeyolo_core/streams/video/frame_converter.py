"""Convert the frames that PyAV decodes to BGR, on demand and at the size that their consumer needs."""

from __future__ import annotations

import threading
from fractions import Fraction
from functools import partial
from typing import Any

import av
import cv2
import numpy as np
from av.filter import Graph
from av.video.reformatter import VideoReformatter

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.bit_depth import BitDepthConverter
from edgeyolo_core.imaging.encodings import convert_packed_to_bgr
from edgeyolo_core.imaging.image_header import check_image_size
from edgeyolo_core.imaging.lazy_image import LazyImage

# Python 3.8 gets PyAV 12, 3.9 gets 15, and 3.10 gets 17.
PYAV_VERSION = int(av.__version__.partition(".")[0])
# libswscale rejects these. H.273's "reserved" is read as unspecified, and BT.2020 CL as BT.2020 NCL.
_APPROXIMATED_COLOR_MATRICES = {3: 2, 10: 9}
_PLANAR_8_BIT_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p")
# Above this fraction of the pixels, converting the whole frame is faster than resizing its three planes.
_MAX_RESIZED_PIXEL_FRACTION = 0.25
_PROBE_BLOCK_SIZE = 16
_PROBE_BLOCK_COUNT = 16


class UnsupportedPixelFormat(BadFrame):
    """libswscale has no conversion from the pixel format and color matrix of a frame."""


class FrameConverter:
    """Wraps the PyAV frames of one stream in `LazyImage`s. `name` identifies the stream in error messages.

    Call `create_lazy_image` from one thread, in display order. The images may be decoded on any thread.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._bit_depth_converter = BitDepthConverter()
        self._scaler = _Scaler()
        self._color_format: tuple[str, int, int] | None = None
        self._yuv_to_bgr: np.ndarray | None = None

    def create_lazy_image(self, frame: Any, luma_encoding: str | None = None) -> LazyImage:
        """Return the `av.VideoFrame` `frame` as an image, in the color matrix and range that it declares.

        If `luma_encoding` is given, the luma plane holds an image of that ROS encoding, and the chroma is ignored.

        Raises:
            BadFrame: The frame exceeds the size limits.
            UnsupportedPixelFormat: Its pixels cannot be converted to BGR.
        """
        size_wh = (frame.width, frame.height)
        check_image_size(*size_wh, self._name)
        if luma_encoding:
            return LazyImage(
                size_wh, lambda _: convert_packed_to_bgr(_view_plane(frame.planes[0]), luma_encoding, None)
            )
        if frame.colorspace in _APPROXIMATED_COLOR_MATRICES:
            frame.colorspace = _APPROXIMATED_COLOR_MATRICES[frame.colorspace]
        pixel_format = frame.format
        try:
            if pixel_format.name.startswith("gray") and pixel_format.components[0].bits > 8:
                gray = self._scaler.reformatter.reformat(frame, format="gray16le").to_ndarray()
                return LazyImage.from_image(convert_packed_to_bgr(gray, "mono16", self._bit_depth_converter))
            color_format = (pixel_format.name, frame.colorspace, frame.color_range)
            if color_format != self._color_format:
                if pixel_format.name in _PLANAR_8_BIT_FORMATS:
                    self._yuv_to_bgr = self._fit_color_matrix(*color_format)
                else:
                    self._yuv_to_bgr = None
                    # An unsupported format then fails here, and not in each consumer.
                    self._scaler.convert_to_bgr(frame)
                self._color_format = color_format
        except av.FFmpegError as error:
            raise UnsupportedPixelFormat(
                f"PyAV cannot convert the pixels of {self._name}, which are {pixel_format.name} with the color "
                f"matrix {frame.colorspace} ({error.strerror}). Convert the video to BT.709."
            ) from error
        return LazyImage(size_wh, partial(self._convert_to_bgr, frame, self._yuv_to_bgr))

    def _convert_to_bgr(self, frame: Any, yuv_to_bgr: np.ndarray | None, min_wh: tuple[int, int]) -> np.ndarray:
        is_small = min_wh[0] * min_wh[1] <= _MAX_RESIZED_PIXEL_FRACTION * frame.width * frame.height
        if yuv_to_bgr is None or not is_small or frame.planes[0].line_size < 0:
            return self._scaler.convert_to_bgr(frame)
        # Both steps are linear, so this equals resizing the converted frame. libswscale's filters would give
        # other pixels than the `cv2.resize` of training, and take longer.
        yuv = cv2.merge([cv2.resize(_view_plane(plane), min_wh) for plane in frame.planes])
        return cv2.transform(yuv, yuv_to_bgr)

    def _fit_color_matrix(self, pixel_format: str, colorspace: int, color_range: int) -> np.ndarray:
        """Return the 3x4 affine transform from YUV to BGR that libswscale applies, from blocks of uniform color."""
        side = _PROBE_BLOCK_SIZE * _PROBE_BLOCK_COUNT
        probe = av.VideoFrame(side, side, pixel_format)
        probe.colorspace, probe.color_range = colorspace, color_range
        # No channel is clipped within these limits.
        yuv = np.random.default_rng(0).integers(96, 160, (_PROBE_BLOCK_COUNT, _PROBE_BLOCK_COUNT, 3), np.uint8)
        for plane, values in zip(probe.planes, cv2.split(yuv)):
            _view_plane(plane)[:] = cv2.resize(values, (plane.width, plane.height), interpolation=cv2.INTER_NEAREST)
        centers = slice(_PROBE_BLOCK_SIZE // 2, None, _PROBE_BLOCK_SIZE)
        bgr = self._scaler.convert_to_bgr(probe)[centers, centers].reshape(-1, 3)
        return np.linalg.lstsq(np.column_stack([yuv.reshape(-1, 3), np.ones(len(bgr))]), bgr, rcond=None)[0].T


class _Scaler(threading.local):
    """The libswscale contexts of one thread."""

    def __init__(self) -> None:
        self.reformatter = VideoReformatter()
        self._graph: Any = None
        self._graph_layout: tuple[int, int, str] | None = None

    def convert_to_bgr(self, frame: Any) -> np.ndarray:
        """Return `frame` at full size."""
        # libswscale writes pixels in blocks, so it needs a width that is a multiple of 16, and a spare last row.
        if hasattr(self.reformatter, "reformat_to") and frame.width % 16 == 0:
            # FFmpeg's aligned allocations fragment the heap, which costs a 1080p frame up to 1,000 page faults.
            bgr = np.empty((frame.height + 1, frame.width, 3), np.uint8)[:-1]
            self.reformatter.reformat_to(frame, av.VideoFrame.from_numpy_buffer(bgr, "bgr24"))
            return bgr
        if PYAV_VERSION < 17:
            frame = self._filter_to_bgr(frame)
        return np.ascontiguousarray(self.reformatter.reformat(frame, format="bgr24").to_ndarray())

    def _filter_to_bgr(self, frame: Any) -> Any:
        """Convert `frame` with a filter graph, since an older PyAV's reformatter ignores its color matrix and range."""
        layout = (frame.width, frame.height, frame.format.name)
        if layout != self._graph_layout:
            self._graph_layout = layout
            self._graph = Graph()
            width, height, pixel_format = layout
            source = self._graph.add_buffer(width=width, height=height, format=pixel_format, time_base=Fraction(1))
            converter = self._graph.add("format", "bgr24")
            sink = self._graph.add("buffersink")
            source.link_to(converter)
            converter.link_to(sink)
            self._graph.configure()
        self._graph.push(frame)
        return self._graph.pull()


def _view_plane(plane: Any) -> np.ndarray:
    return np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
