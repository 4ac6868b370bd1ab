"""Run a GStreamer pipeline as a live source."""

from __future__ import annotations

import ctypes
import os
import re
import time
from contextlib import ExitStack
from ctypes import POINTER, byref
from functools import partial
from typing import Any

from edgeyolo_core.common.credentials import redact_credentials, redact_message
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.live import gstreamer_library as library
from edgeyolo_core.streams.live.connection import (
    STOP_POLL_PERIOD_S,
    TIMEOUT_S,
    AuthenticationError,
    FrameReceiver,
    StreamError,
    create_lost_connection_error,
)
from edgeyolo_core.streams.live.gstreamer_frames import SampleConverter
from edgeyolo_core.streams.live.pipeline_description import SINK_NAME, complete_pipeline

# Decoders wait for a key frame, rtspsrc buffers 2 s by default, and a CSI camera takes seconds to start.
_FIRST_FRAME_TIMEOUT_S = 15.0
# The end of any other pipeline is a lost connection.
_FINITE_SOURCE = re.compile(r"filesrc\b|\bfile://|\bnum-buffers\s*=")


class GStreamerPipeline:
    """The user's `pipeline`, which messages call `name`. Raises `UserError` if it cannot be constructed."""

    def __init__(self, pipeline: str, name: str) -> None:
        self._gst = library.load_gstreamer()
        self._pipeline = pipeline
        self._name = name
        self._converter = SampleConverter(name)
        self._description = complete_pipeline(pipeline, self._converter.pixel_formats)
        if redact_credentials(pipeline) != pipeline:
            # GST_DEBUG would print the credentials.
            self._gst.gst_debug_set_active(0)
        self._gst.gst_object_unref(self._parse_description())

    def receive_frames(self, receiver: FrameReceiver) -> None:
        """Play the pipeline, and pass its frames to `receiver`. Raise `StreamError` if it fails or stalls."""
        gst = self._gst
        with ExitStack() as stack:
            pipeline = self._parse_description()
            sink = gst.gst_bin_get_by_name(pipeline, SINK_NAME.encode())
            bus = gst.gst_element_get_bus(pipeline)
            for instance in (pipeline, sink, bus):
                stack.callback(gst.gst_object_unref, instance)
            stack.callback(gst.gst_element_set_state, pipeline, library.STATE_NULL)
            result = gst.gst_element_set_state(pipeline, library.STATE_PAUSED)
            # A file plays in real time. A live source's frames are not held until their presentation time.
            if result == library.STATE_CHANGE_NO_PREROLL:
                gst.gst_util_set_object_arg(sink, b"sync", b"false")
            if result != library.STATE_CHANGE_FAILURE:
                result = gst.gst_element_set_state(pipeline, library.STATE_PLAYING)
            self._raise_bus_error(bus)
            if result == library.STATE_CHANGE_FAILURE:
                raise StreamError(f"{self._name} cannot be started. Run it with gst-launch-1.0 to see the cause.")
            self._pull_samples(sink, bus, receiver)

    def _pull_samples(self, sink: int, bus: int, receiver: FrameReceiver) -> None:
        gst = self._gst
        start_time_s = time.monotonic()
        last_frame_time_s = None
        while not receiver.stop.is_set():
            if sample := gst.gst_app_sink_try_pull_sample(sink, int(STOP_POLL_PERIOD_S * 1e9)):
                last_frame_time_s = time.monotonic()
                try:
                    timestamp_s = self._read_capture_time(sink, sample)
                    image = self._converter.create_lazy_image(sample)
                finally:
                    gst.gst_mini_object_unref(sample)
                receiver.put_image(partial(LazyImage.from_image, image), timestamp_s, last_frame_time_s)
            # This also discards the other messages, which would accumulate.
            self._raise_bus_error(bus)
            if sample:
                continue
            if gst.gst_app_sink_is_eos(sink):
                if _FINITE_SOURCE.search(self._description):
                    return
                raise create_lost_connection_error(self._name, None)
            if last_frame_time_s is None and time.monotonic() - start_time_s > _FIRST_FRAME_TIMEOUT_S:
                raise StreamError(
                    f"{self._name} gave no frame within {_FIRST_FRAME_TIMEOUT_S:g} s. Check that its source is "
                    "sending, and that the stream has key frames."
                )
            if last_frame_time_s and time.monotonic() - last_frame_time_s > TIMEOUT_S:
                raise create_lost_connection_error(self._name, TimeoutError())

    def _read_capture_time(self, sink: int, sample: int) -> float | None:
        """Return the timestamp of `sample` as Unix time. A live source sets it to the pipeline's clock at capture."""
        gst = self._gst
        timestamp_ns = gst.gst_sample_get_buffer(sample).contents.pts
        running_ns = gst.gst_segment_to_running_time(
            gst.gst_sample_get_segment(sample), library.FORMAT_TIME, timestamp_ns
        )
        if running_ns == library.CLOCK_TIME_NONE or not (clock := gst.gst_element_get_clock(sink)):
            return None
        age_ns = gst.gst_clock_get_time(clock) - gst.gst_element_get_base_time(sink) - running_ns
        now_s = time.time()
        gst.gst_object_unref(clock)
        return now_s - age_ns / 1e9

    def _parse_description(self) -> int:
        error = POINTER(library.Error)()
        flags = library.PARSE_FLAG_FATAL_ERRORS
        if pipeline := self._gst.gst_parse_launch_full(os.fsencode(self._description), None, flags, byref(error)):
            return pipeline
        message = self._take_message(error)
        if message.startswith('no element "nv'):
            hint = "It needs a Jetson with NVIDIA's plugins (nvidia-l4t-gstreamer)."
        elif message.startswith("no element"):
            hint = "Check its name with gst-inspect-1.0, or install the gstreamer1.0 package that has it."
        else:
            hint = "Check it with gst-launch-1.0. Its last element must give raw video."
        raise UserError(f"GStreamer cannot parse {self._name}: {message}. {hint}")

    def _raise_bus_error(self, bus: int) -> None:
        gst = self._gst
        if not (bus_message := gst.gst_bus_pop_filtered(bus, library.MESSAGE_ERROR)):
            return
        error, debug_text = POINTER(library.Error)(), ctypes.c_char_p()
        gst.gst_message_parse_error(bus_message, byref(error), byref(debug_text))
        # The first line is a location in GStreamer's source.
        details = redact_message(os.fsdecode(debug_text.value or b"").partition("\n")[2], self._pipeline)
        gst.g_free(debug_text)
        gst.gst_mini_object_unref(bus_message)
        message = self._take_message(error)
        if re.search("Unauthorized|Not authorized|No supported authentication", f"{message} {details}"):
            raise AuthenticationError(f"{self._name} failed: the server rejected the user name or password.")
        raise StreamError(f"{self._name} failed: {message}. {' '.join(details.split()).rstrip('.')}".rstrip(". ") + ".")

    def _take_message(self, error: Any) -> str:
        """Free the GError `error`, and return its message without credentials."""
        message = os.fsdecode(error.contents.message)
        self._gst.g_error_free(error)
        return redact_message(message, self._pipeline).rstrip(".")
