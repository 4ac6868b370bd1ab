"""Write a copy of a bag, with the detections and their image sizes added."""

from __future__ import annotations

import heapq
import shlex
import sqlite3
import struct
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Callable, Iterator

from rosbags import rosbag2
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore

from edgeyolo_core.common.atomic_write import create_directory_atomically, translate_write_errors
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.ros_messages.detection_cdr import serialize_detections
from edgeyolo_core.ros_messages.fields import get_image_size_topic, is_ros_name
from edgeyolo_core.streams.frames import BagMessageInfo
from edgeyolo_core.streams.rosbag.message_types import (
    CAMERA_INFO_TYPE,
    DETECTION_ARRAY_TYPE,
    create_typestore,
    serialize_image_size,
)
from edgeyolo_core.streams.rosbag.reader import IS_LEGACY_ROSBAGS, Bag, check_sqlite_path
from edgeyolo_core.structures.detections import Detections

# Version 9 encodes QoS in a format that Humble and older cannot read.
_BAG_VERSION = 8
_PLACEHOLDER_TYPE_HASH = "RIHS01_" + "0" * 64
# The connection index, the recording time in nanoseconds, and the message length in bytes.
_RECORD_HEADER = struct.Struct("<BqI")


@contextmanager
def open_detection_writer(
    source_path: Path, output_path: Path, topic: str, distro: str | None, stop: threading.Event
) -> Iterator[Callable[[BagMessageInfo, tuple[int, int], Detections], None]]:
    """Yield a function that takes each image's message info, size and detections, in recording order.

    When the block ends without an error, they are merged with the original messages into a new bag.

    Args:
        source_path: The bag to copy.
        output_path: The directory of the new bag.
        topic: The topic of the detections. The image sizes are written to its `image_size` subtopic.
        distro: The ROS distribution whose vision_msgs layout is written, or None to infer it from the source.
        stop: Aborts the copy with `KeyboardInterrupt` when it is set.

    Raises:
        UserError: The source is a ROS 1 bag, `topic` is invalid or already in it, or `output_path` cannot be written.
    """
    bag = Bag(source_path)
    if bag.is_ros1:
        raise UserError(
            f"--out-bag copies a ROS 2 bag, but {source_path} is a ROS 1 bag. Use --json, or convert it first: "
            f"rosbags-convert --src {shlex.quote(str(source_path))} --dst DIRECTORY"
        )
    topic = f"/{topic.lstrip('/')}"
    if not is_ros_name(topic):
        raise UserError(f"--out-topic is {topic!r}, which is not a valid topic name. Use one such as /detections.")
    if bag.path.resolve() in output_path.resolve().parents:
        raise UserError(f"{output_path} is inside the bag that is being read. Use a path outside it.")
    added_types = {get_image_size_topic(topic): CAMERA_INFO_TYPE, topic: DETECTION_ARRAY_TYPE}
    with bag.open_reader() as reader:
        if existing := sorted(added_types.keys() & reader.topics):
            raise UserError(f"{bag.path} already has {existing[0]}. Choose another topic with --out-topic.")
    options: dict[str, Any] = {} if IS_LEGACY_ROSBAGS else {"version": _BAG_VERSION}
    if bag.is_mcap and not IS_LEGACY_ROSBAGS:
        options["storage_plugin"] = rosbag2.StoragePlugin.MCAP
    else:
        check_sqlite_path(output_path.resolve())
    distro = distro or bag.distro
    typestore = create_typestore(distro)

    # New messages are spooled to disk: memory use must stay constant, and only the thread that opened a bag may use it.
    with create_directory_atomically(output_path) as directory, tempfile.TemporaryFile(dir=directory.parent) as spool:

        def add_detections(image_info: BagMessageInfo, size_wh: tuple[int, int], detections: Detections) -> None:
            stamp = divmod(image_info.stamp_ns, 10**9)
            detections_cdr = serialize_detections(detections, stamp, image_info.frame_id, distro == "foxy")
            image_size_cdr = serialize_image_size(typestore, image_info, size_wh)
            with translate_write_errors(output_path):
                for index, content in enumerate((image_size_cdr, detections_cdr)):
                    spool.write(_RECORD_HEADER.pack(index, image_info.recorded_ns, len(content)) + content)

        yield add_detections
        error_translation = _translate_sqlite_errors(output_path)
        with bag.open_reader() as reader, error_translation, rosbag2.Writer(directory, **options) as writer:
            copies = _copy_connections(reader.connections, writer, typestore)
            original_messages = (
                (copies[connection.id], recorded_ns, content)
                for connection, recorded_ns, content in bag.iterate_messages(reader, reader.connections)
            )
            added_connections = [
                writer.add_connection(name, message_type, typestore=typestore)
                for name, message_type in added_types.items()
            ]
            added_messages = _read_spooled_messages(spool, added_connections)
            for message in heapq.merge(original_messages, added_messages, key=lambda message: message[1]):
                if stop.is_set():
                    raise KeyboardInterrupt
                writer.write(*message)


@contextmanager
def _translate_sqlite_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise UserError(f"Cannot write {path}: {error}. Free disk space, or write elsewhere.") from error


def _read_spooled_messages(spool: IO[bytes], connections: list[Any]) -> Iterator[tuple[Any, int, bytes]]:
    spool.seek(0)
    while header := spool.read(_RECORD_HEADER.size):
        index, recorded_ns, length = _RECORD_HEADER.unpack(header)
        yield connections[index], recorded_ns, spool.read(length)


def _copy_connections(connections: list[Any], writer: Any, typestore: Any) -> dict[int, Any]:
    """Map the ID of each of `connections` to its copy in `writer`. Identical connections get one copy."""
    copies = {}
    for original in connections:
        duplicates = [
            copy
            for copy in writer.connections
            if (copy.topic, copy.msgtype, copy.ext) == (original.topic, original.msgtype, original.ext)
        ]
        copies[original.id] = duplicates[0] if duplicates else _copy_connection(original, writer, typestore)
    return copies


def _copy_connection(original: Any, writer: Any, typestore: Any) -> Any:
    """Add `original` to `writer`, which requires the type definition and hash that bags before Iron usually lack."""
    type_name = original.msgtype
    definition = original.msgdef if IS_LEGACY_ROSBAGS else original.msgdef.data
    add_connection = partial(
        writer.add_connection, original.topic, type_name, offered_qos_profiles=original.ext.offered_qos_profiles
    )
    if not (definition or original.digest) and type_name in typestore.types:
        return add_connection(typestore=typestore)
    digest = original.digest or _compute_type_hash(type_name, definition)
    if IS_LEGACY_ROSBAGS and not (definition and digest):
        # This makes rosbags store no definition. On reading, it rejects a definition that does not match its hash.
        writer.added_types.append(type_name)
    return add_connection(msgdef=definition, rihs01=digest or _PLACEHOLDER_TYPE_HASH)


def _compute_type_hash(type_name: str, definition: str) -> str | None:
    """Return the RIHS01 hash, or None if rosbags cannot parse the type, as for an action or a wstring field."""
    typestore = get_typestore(Stores.EMPTY)
    with suppress(KeyError, TypesysError):
        typestore.register(get_types_from_msg(definition, type_name))
        return typestore.hash_rihs01(type_name) if definition else None
    return None
