"""ctypes declarations for the parts of GStreamer that capture needs, all of which are stable since 1.10.

OpenCV's backend would print a pipeline's password, hide the cause of an error, and, in JetPack 5's versions, block
forever on a stalled source. PyGObject has no wheels, and is absent from most virtual environments.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import lru_cache

from edgeyolo_core.common.errors import UserError

INSTALL_HINT = "Run `sudo apt install gstreamer1.0-plugins-base gstreamer1.0-plugins-good`."
STATE_NULL, STATE_PAUSED, STATE_PLAYING = 1, 3, 4
STATE_CHANGE_FAILURE, STATE_CHANGE_NO_PREROLL = 0, 3
MESSAGE_ERROR = 2
PARSE_FLAG_FATAL_ERRORS = 1
FORMAT_TIME = 3
MAP_READ = 1
CLOCK_TIME_NONE = 2**64 - 1


class Error(Structure):
    """GError."""

    _fields_ = (("domain", ctypes.c_uint32), ("code", c_int), ("message", c_char_p))


class Buffer(Structure):
    """The start of GstBuffer, on a 64-bit platform."""

    _fields_ = (("mini_object", c_void_p * 8), ("pool", c_void_p), ("pts", c_uint64))


class VideoInfo(Structure):
    """GstVideoInfo."""

    _fields_ = (
        ("format_info", POINTER(c_int)),
        *((name, c_int) for name in ("interlace_mode", "flags", "width", "height")),
        ("size", c_size_t),
        *((name, c_int) for name in ("views", "chroma_site", "color_range", "color_matrix", "transfer", "primaries")),
        *((name, c_int) for name in ("par_n", "par_d", "fps_n", "fps_d")),
        ("offset", c_size_t * 4),
        ("stride", c_int * 4),
        ("reserved", c_void_p * 4),
    )


class VideoFrame(Structure):
    """GstVideoFrame."""

    _fields_ = (
        ("info", VideoInfo),
        ("flags", c_int),
        ("buffer", c_void_p),
        ("meta", c_void_p),
        ("id", c_int),
        ("data", c_void_p * 4),
        ("map_infos", c_void_p * 13 * 4),
        ("reserved", c_void_p * 4),
    )


# The return type and the argument types of each function.
_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "g_error_free": (None, c_void_p),
    "g_free": (None, c_void_p),
    "gst_app_sink_is_eos": (c_int, c_void_p),
    "gst_app_sink_try_pull_sample": (c_void_p, c_void_p, c_uint64),
    "gst_bin_get_by_name": (c_void_p, c_void_p, c_char_p),
    "gst_bus_pop_filtered": (c_void_p, c_void_p, c_int),
    "gst_clock_get_time": (c_uint64, c_void_p),
    "gst_debug_set_active": (None, c_int),
    "gst_element_get_base_time": (c_uint64, c_void_p),
    "gst_element_get_bus": (c_void_p, c_void_p),
    "gst_element_get_clock": (c_void_p, c_void_p),
    "gst_element_set_state": (c_int, c_void_p, c_int),
    "gst_init": (None, c_void_p, c_void_p),
    "gst_message_parse_error": (None, c_void_p, c_void_p, c_void_p),
    "gst_mini_object_unref": (None, c_void_p),
    "gst_object_unref": (None, c_void_p),
    "gst_parse_launch_full": (c_void_p, c_char_p, c_void_p, c_int, c_void_p),
    "gst_sample_get_buffer": (POINTER(Buffer), c_void_p),
    "gst_sample_get_caps": (c_void_p, c_void_p),
    "gst_sample_get_segment": (c_void_p, c_void_p),
    "gst_segment_to_running_time": (c_uint64, c_void_p, c_int, c_uint64),
    "gst_util_set_object_arg": (None, c_void_p, c_char_p, c_char_p),
    "gst_version_string": (c_char_p,),
    "gst_video_format_to_string": (c_char_p, c_int),
    "gst_video_frame_map": (c_int, c_void_p, c_void_p, c_void_p, c_int),
    "gst_video_frame_unmap": (None, c_void_p),
    "gst_video_info_from_caps": (c_int, c_void_p, c_void_p),
}
_LIBRARY_NAMES = ("libgstapp-1.0.so.0", "libgstvideo-1.0.so.0")


@lru_cache(maxsize=None)
def load_gstreamer() -> ctypes.CDLL:
    """Initialize GStreamer, and return an object with the functions above. Raise `UserError` if it is missing."""
    try:
        # Each also resolves the symbols of its dependencies: GStreamer's core and GLib.
        gst, video = map(ctypes.CDLL, _LIBRARY_NAMES)
    except OSError as error:
        raise UserError(f"GStreamer cannot be loaded: {error}. {INSTALL_HINT}") from None
    for name, (return_type, *argument_types) in _SIGNATURES.items():
        function = getattr(video if name.startswith("gst_video_") else gst, name)
        function.restype, function.argtypes = return_type, argument_types
        setattr(gst, name, function)
    gst.gst_init(None, None)
    return gst
