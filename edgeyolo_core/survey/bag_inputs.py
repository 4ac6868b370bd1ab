"""Selects and reads the topics of a bag that locate its images: camera info, pose, fix, gimbal and range."""

from __future__ import annotations

import logging
import posixpath
import re
from contextlib import closing
from typing import Any, Generator, Mapping, NamedTuple

from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.streams.rosbag.deserialization import deserialize_message
from edgeyolo_core.streams.rosbag.reader import Bag
from edgeyolo_core.survey.input_types import INPUT_TYPES, NO_TOPIC, get_topic_flag

log = logging.getLogger(__name__)


class InputMessage(NamedTuple):
    """A deserialized message, with the key of its input in `INPUT_TYPES` and its recording time."""

    input_name: str
    recorded_ns: int
    message: Any


def select_input_topics(bag: Bag, image_topic: str | None, requested: Mapping[str, str | None]) -> dict[str, str]:
    """Return the topic of "image" and of each key of `INPUT_TYPES` that `bag` has.

    Args:
        bag: The recording.
        image_topic: The image topic, or None for the only one.
        requested: For each input, a topic, `NO_TOPIC`, or None to select it by type and name.

    Raises:
        UserError: A requested or required topic is missing, or several topics fit one input.
    """
    with bag.open_reader() as reader:
        topics = {"image": bag.select_image_connections(reader, image_topic)[0].topic}
        connections = [connection for connection in reader.connections if connection.msgcount]
    for name, input_type in INPUT_TYPES.items():
        available = sorted({item.topic for item in connections if item.msgtype in input_type.message_types})
        type_names = " or ".join(message_type.rpartition("/")[2] for message_type in input_type.message_types)
        if (topic := requested.get(name)) == NO_TOPIC:
            candidates = []
        elif topic:
            candidates = [item for item in available if item.lstrip("/") == topic.lstrip("/")]
            if not candidates:
                raise UserError(
                    f"{get_topic_flag(name)} is {topic}, but the {type_names} topics of {bag.path} are: "
                    f"{', '.join(available) or 'none'}.{format_suggestion(topic, available)}"
                )
        else:
            candidates = _find_conventional_topics(name, available, topics["image"])
            if available and not candidates:
                log.info("Ignoring %s. Select a topic with %s.", ", ".join(available), get_topic_flag(name))
        if len(candidates) > 1:
            raise UserError(
                f"{bag.path} has several {type_names} topics: {', '.join(candidates)}. "
                f"Choose one with {get_topic_flag(name)}."
            )
        if candidates:
            topics[name] = candidates[0]
        elif input_type.is_required:
            tf_hint = format_tf_hint(bag) if name == "pose" else ""
            raise UserError(
                f"The survey needs a {type_names} topic in {bag.path}. Record `{name}` with the images.{tf_hint}"
            )
    return topics


def format_tf_hint(bag: Bag) -> str:
    """Return the sentences to append to an error about the camera pose if `bag` has TF, or an empty string."""
    with bag.open_reader() as reader:
        if not any(posixpath.basename(connection.topic) in ("tf", "tf_static") for connection in reader.connections):
            return ""
    return " The bag has TF, which `survey` does not read. To use it, play the bag to the locator node with map_file."


def iterate_input_messages(bag: Bag, topics: Mapping[str, str]) -> Generator[InputMessage, None, None]:
    """Yield the messages of `bag` on the `topics` other than the image's, in recording order.

    Raises:
        UserError: The bag or one of these messages is corrupt.
    """
    names = {topic: name for name, topic in topics.items() if name in INPUT_TYPES}
    with bag.open_reader() as reader:
        connections = [connection for connection in reader.connections if connection.topic in names]
        with closing(bag.iterate_messages(reader, connections)) as messages:
            for connection, recorded_ns, content in messages:
                try:
                    message = deserialize_message(content, connection.msgtype, bag.is_ros1)
                except ValueError as error:
                    raise UserError(f"{bag.path} has a corrupt message on {connection.topic}.") from error
                yield InputMessage(names[connection.topic], recorded_ns, message)


def _find_conventional_topics(name: str, available: list[str], image_topic: str) -> list[str]:
    """Return the `available` topics that match the first pattern of the input `name` that any of them matches."""
    for pattern in INPUT_TYPES[name].topic_patterns:
        if matches := [topic for topic in available if re.search(pattern, topic)]:
            if name != "camera_info":
                return matches
            depths = [len(posixpath.commonpath([f"/{topic}", f"/{image_topic}"])) for topic in matches]
            return [topic for topic, depth in zip(matches, depths) if depth == max(depths)]
    return []
