"""Read one image topic of a bag as a frame source."""

from __future__ import annotations

from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generator, Iterable, Iterator

import numpy as np

from edgeyolo_core.common.errors import BadFrame, UserError
from edgeyolo_core.imaging.bit_depth import BitDepthConverter
from edgeyolo_core.imaging.encodings import decode_image_message
from edgeyolo_core.imaging.lazy_decoding import create_lazy_image
from edgeyolo_core.ros_messages.fields import get_stamp_ns
from edgeyolo_core.streams.frames import BagMessageInfo, Frame, FrameSource, create_unreadable_frame
from edgeyolo_core.streams.rosbag.deserialization import deserialize_message
from edgeyolo_core.streams.rosbag.reader import COMPRESSED_FILE_HINT, Bag
from edgeyolo_core.streams.rosbag.video_frames import VideoTopic
from edgeyolo_core.streams.video.video_messages import get_header, is_video_message

_RATE_ESTIMATE_FRAME_COUNT = 30
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def open_bag_source(path: Path, topic: str | None) -> FrameSource:
    """Open `topic` of the bag at `path`, or its only image topic if that is None. Raise `UserError` on failure."""
    bag = Bag(path)
    with bag.open_reader() as reader:
        connections = bag.select_image_connections(reader, topic)
        times_ns = _read_first_times_ns(bag, reader, connections)
    # The bag's duration would give a wrong rate for a camera that starts late or stops early.
    period_s = float(np.median(np.diff(times_ns))) / 1e9 if len(times_ns) > 1 else 0.0
    rate_hz = 1 / period_s if period_s > 1e-3 else None
    topic = connections[0].topic
    bag_name = bag.path.resolve().name
    video_topic = VideoTopic(f"{topic} in {bag.path}", bag_name)
    return FrameSource("bag", bag.files, rate_hz, partial(_iterate_frames, bag, topic, bag_name, video_topic))


def _read_first_times_ns(bag: Bag, reader: Any, connections: list[Any]) -> list[int]:
    if bag.is_ros1:
        # The index is in memory, so no chunk is decompressed.
        entries = (entry for item in connections for entry in reader.indexes[item.id][:_RATE_ESTIMATE_FRAME_COUNT])
        return sorted(entry.time for entry in entries)[:_RATE_ESTIMATE_FRAME_COUNT]
    times_ns = []
    # Corruption is reported later, when frame iteration reaches it.
    with suppress(UserError), closing(bag.iterate_messages(reader, connections)) as messages:
        for _, recorded_ns, _ in islice(messages, _RATE_ESTIMATE_FRAME_COUNT):
            times_ns.append(recorded_ns)
    return times_ns


def _iterate_frames(bag: Bag, topic: str, bag_name: str, video_topic: VideoTopic) -> Iterator[Frame]:
    with closing(_iterate_messages(bag, topic)) as messages:
        # The first intact message determines whether the topic is a video.
        first_items = []
        is_video = False
        for item in messages:
            first_items.append(item)
            if not isinstance(item, BadFrame):
                is_video = is_video_message(item[1])
                break
        items = chain(first_items, messages)
        yield from video_topic.decode_frames(items) if is_video else _create_image_frames(items, bag_name)


def _iterate_messages(bag: Bag, topic: str) -> Generator[tuple[BagMessageInfo, Any] | BadFrame, None, None]:
    with bag.open_reader() as reader:
        messages = bag.iterate_messages(reader, bag.select_image_connections(reader, topic))
        for index, (connection, recorded_ns, content) in enumerate(messages):
            if content[:4] == _ZSTD_MAGIC:
                raise UserError(f"The messages of {bag.path} are compressed. {COMPRESSED_FILE_HINT}")
            try:
                message = deserialize_message(content, connection.msgtype, bag.is_ros1)
            except ValueError:
                yield BadFrame(f"Message {index} on {topic} in {bag.path} is corrupt.")
                continue
            header = get_header(message, SimpleNamespace)
            yield BagMessageInfo(get_stamp_ns(header), header.frame_id, recorded_ns, topic), message


def _create_image_frames(items: Iterable[tuple[BagMessageInfo, Any] | BadFrame], bag_name: str) -> Iterator[Frame]:
    converter = BitDepthConverter()
    for index, item in enumerate(items):
        if isinstance(item, BadFrame):
            yield create_unreadable_frame(bag_name, index, str(item))
            continue
        info, message = item
        yield Frame(
            bag_name,
            index,
            read_image=partial(decode_image_message, message, converter),
            time_s=(info.stamp_ns or info.recorded_ns) / 1e9,
            bag_info=info,
            read_lazy_image=partial(create_lazy_image, message, converter),
        )
