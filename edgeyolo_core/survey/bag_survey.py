"""Detects and locates the objects in a bag, and fuses them into a map as the locator node does."""

from __future__ import annotations

import math
import re
import threading
from collections import Counter, deque
from types import SimpleNamespace
from typing import Any, Generator, Iterable, Iterator, Mapping, NamedTuple

import numpy as np

from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.inference.detector import Detector
from edgeyolo_core.inference.pipeline.pipeline import Pipeline, PipelineResult
from edgeyolo_core.localization.camera_model import CameraModel
from edgeyolo_core.localization.georeference import Georeference
from edgeyolo_core.localization.ground_locator import GroundLocator
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.ros_messages.fields import is_rectified_topic
from edgeyolo_core.streams.frames import BagMessageInfo, Frame
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.survey.bag_inputs import InputMessage
from edgeyolo_core.survey.object_map import ObjectMap
from edgeyolo_core.survey.records import LocatedFrame

# An image is located after the messages recorded up to this much later, so that its pose can be interpolated.
_LOOKAHEAD_NS = 1_000_000_000
# Jitter must not halve the rate of a camera that runs at exactly the maximum rate.
_RATE_TOLERANCE = 0.9


class DetectedFrame(NamedTuple):
    """The `detections` in an image message of `size_wh` pixels."""

    bag_info: BagMessageInfo
    size_wh: tuple[int, int]
    detections: Detections


class FailureCounter:
    """Counts the frames that fail, by cause. Messages that differ only in their numbers have the same cause."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._messages: dict[str, str] = {}

    def count_failure(self, message: str) -> None:
        """Count one frame that failed with `message`."""
        cause = re.sub(r"-?\d[\d.e+-]*", "", message)
        self._counts[cause] += 1
        self._messages.setdefault(cause, message)

    def list_failures(self) -> list[tuple[int, str]]:
        """Return the frame count and the first message of each cause, the most frequent first."""
        return [(count, self._messages[cause]) for cause, count in self._counts.most_common()]


class BagSurvey:
    """Builds the map of a recording, one frame at a time.

    Args:
        settings: The localization settings.
        topics: The result of `select_input_topics`.
        messages: The result of `iterate_input_messages`.
        max_objects: The capacity of the map.
        rectified: Whether the images are rectified, whatever their topic's name.

    Attributes:
        object_map: The map.
        camera_positions: The camera's position in the world frame, for each located frame.
        georeference: That of the latest frame that had one.
        location_failures: The frames without positions.
        georeference_failures: The frames with world positions, but no geodetic ones.
    """

    def __init__(
        self,
        settings: GroundSettings,
        topics: Mapping[str, str],
        messages: Iterator[InputMessage],
        max_objects: int,
        rectified: bool = False,
    ) -> None:
        self._locator = GroundLocator(settings, topics={name: topics[name] for name in topics if name != "image"})
        self._camera_info_topic = topics["camera_info"]
        self._rectified = rectified or is_rectified_topic(topics["image"])
        self._messages = messages
        self._next_message = next(messages, None)
        self._camera_infos: deque[InputMessage] = deque()
        self.object_map = ObjectMap(max_objects, size_priors=settings.size_priors)
        self.camera_positions: list[np.ndarray] = []
        self.georeference: Georeference | None = None
        self.location_failures = FailureCounter()
        self.georeference_failures = FailureCounter()

    def add_frame(self, frame: DetectedFrame) -> None:
        """Locate the detections of `frame` and add them to the map. Raise `UserError` if the bag is corrupt."""
        info, detections = frame.bag_info, frame.detections
        self._read_messages_until(info.recorded_ns + _LOOKAHEAD_NS)
        sec, nanosec = divmod(info.stamp_ns, 10**9)
        header = SimpleNamespace(stamp=SimpleNamespace(sec=sec, nanosec=nanosec), frame_id=info.frame_id)
        xyxy, names = detections.xyxy.astype(float), detections.names
        try:
            camera = CameraModel.from_camera_info(self._get_camera_info(info), self._rectified, in_camera_frame=True)
            camera = camera.scale_to(frame.size_wh)
            ground = self._locator.locate_boxes(header, xyxy, names, camera, may_wait=False)
        except BadFrame as error:
            self.location_failures.count_failure(str(error))
            return
        if ground.georeference:
            self.georeference = ground.georeference
        else:
            self.georeference_failures.count_failure(ground.georeference_error)
        self.camera_positions.append(ground.camera_pose.position)
        located = LocatedFrame(info.stamp_ns / 1e9, names, detections.score, xyxy, camera, ground)
        self.object_map.add_frame(located, self._locator.frame_id)

    def _read_messages_until(self, recorded_ns: int) -> None:
        while (item := self._next_message) and item.recorded_ns <= recorded_ns:
            if item.input_name == "camera_info":
                self._camera_infos.append(item)
            else:
                getattr(self._locator, f"add_{item.input_name}")(item.message)
            self._next_message = next(self._messages, None)

    def _get_camera_info(self, image: BagMessageInfo) -> Any:
        """Return the CameraInfo that was recorded nearest in time to `image`, since a zoom lens changes it."""
        infos = self._camera_infos
        if not infos:
            raise BadFrame(f"There is no message on {self._camera_info_topic} yet.")
        while len(infos) > 1 and infos[0].recorded_ns + infos[1].recorded_ns <= 2 * image.recorded_ns:
            infos.popleft()
        return infos[0].message


def limit_frame_rate(frames: Iterable[Frame], max_rate_hz: float) -> Iterator[Frame]:
    """Yield those of `frames` whose times differ from the previous one's by about 1 / `max_rate_hz` or more."""
    previous_s = -math.inf
    for frame in frames:
        if frame.time_s is None or abs(frame.time_s - previous_s) >= _RATE_TOLERANCE / max_rate_hz:
            previous_s = frame.time_s or previous_s
            yield frame


def detect_in_frames(
    frames: Iterable[Frame], detector: Detector, stop: threading.Event
) -> Generator[DetectedFrame, None, None]:
    """Yield the detections of `detector` in each readable one of a bag's `frames`, in order, until `stop` is set."""
    results: deque[DetectedFrame] = deque()

    def append_result(result: PipelineResult[Frame]) -> None:
        if result.frame.bag_info:
            results.append(DetectedFrame(result.frame.bag_info, result.lazy_image.size_wh, result.detections))

    with Pipeline(
        detector, append_result, decode=lambda frame: (frame.read_lazy_image or frame.read_image)()
    ) as pipeline:
        for frame in frames:
            if stop.is_set():
                return
            pipeline.submit(frame)
            while results:
                yield results.popleft()
    yield from results
