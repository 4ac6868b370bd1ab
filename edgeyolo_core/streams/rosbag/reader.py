"""Read the messages of a bag sequentially, and translate rosbags errors into `UserError`."""

from __future__ import annotations

import re
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Generator, Iterator, Sequence

from rosbags import rosbag1, rosbag2
from rosbags.rosbag2 import storage_mcap

from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.yaml_io import read_yaml
from edgeyolo_core.streams.video.video_messages import VIDEO_MESSAGE_NAMES

# Python 3.8 and 3.9 get rosbags 0.9, which reads only bag directories up to version 8, and writes only SQLite.
IS_LEGACY_ROSBAGS = not hasattr(rosbag2, "StoragePlugin")
IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
COMPRESSED_FILE_HINT = "A compressed bag can be read only as a directory with its metadata.yaml. Pass that directory."
_PYTHON_UPGRADE_HINT = "The rosbags version for Python 3.8 and 3.9 cannot read that. Use Python 3.10 or later."
_RECOVERY_HINT = "Copy it again, or recover its remaining messages with `mcap recover` or sqlite3's `.recover`."
if IS_LEGACY_ROSBAGS:
    _RECOVERY_HINT += " If it is intact, use Python 3.10 or later, whose rosbags version supports more bags."
# Patterns of the rosbags errors that an intact file can cause.
_HINTS_BY_CAUSE = {
    "Profile is not ros2": (
        "Only MCAP files that ROS 2 recorded are read, not those with Foxglove's JSON or Protobuf schemas, or with "
        "ROS 1 messages. Record the topic with `ros2 bag record`."
    ),
    "not supported|Unsupported": "Convert it to MCAP or SQLite, uncompressed or with zstd, with `ros2 bag convert`.",
    "Unrecognized storage": COMPRESSED_FILE_HINT,
    "files are missing": "Copy the entire bag directory, or run `ros2 bag reindex` on the remaining files.",
    "No space left": "Set TMPDIR to a directory with enough free space for the decompressed bag.",
}
_ROS1_RECOVERY_HINT = "Copy it again, or recover its remaining messages with ROS 1's `rosbag reindex`."
_ROS1_HINTS_BY_CAUSE = {
    "not indexed": "Its recording was interrupted or is still running. Run ROS 1's `rosbag reindex` on it.",
    "magic": "It is not a ROS 1 bag.",
    "not supported": "Rewrite it with ROS 1's `rosbag fix`, unencrypted, and uncompressed or with bz2 or lz4.",
}
_SCHEMA_OVERRIDE_LOCK = threading.Lock()


class Bag:
    """A rosbag2 recording in MCAP or SQLite storage, or a ROS 1 bag.

    Args:
        path: The bag's directory, its metadata.yaml, or one .mcap, .db3, .bag or .bag.active file.

    Raises:
        UserError: The metadata is missing, or the installed rosbags version cannot read the bag.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.parent if path.name == "metadata.yaml" else path
        self.is_ros1 = path.name.endswith((".bag", ".bag.active")) and not path.is_dir()
        self._recovery_hint = _ROS1_RECOVERY_HINT if self.is_ros1 else _RECOVERY_HINT
        self._metadata: dict[str, Any] = {}
        self.is_mcap = False
        if not self.is_ros1:
            self._read_metadata(path)

    def _read_metadata(self, path: Path) -> None:
        directory = self.path if self.path.is_dir() else self.path.parent
        metadata_path = directory / "metadata.yaml"
        if self.path.is_dir() and not metadata_path.is_file():
            raise UserError(
                f"{path} has no metadata.yaml, so its recording was probably interrupted. "
                f"Run `ros2 bag reindex {path}`."
            )
        metadata = read_yaml(metadata_path).get("rosbag2_bagfile_information") if metadata_path.is_file() else None
        self._metadata = metadata if isinstance(metadata, dict) else {}
        if self._metadata.get("relative_file_paths") == [self.path.name]:
            self.path = directory
        storage = self._metadata.get("storage_identifier") if self.path.is_dir() else path.suffix[1:]
        self.is_mcap = storage == "mcap"
        if not self.is_mcap:
            check_sqlite_path(self.path)
        if IS_LEGACY_ROSBAGS and not self.path.is_dir():
            raise UserError(f"{path} is a single file, not a bag directory. {_PYTHON_UPGRADE_HINT}")
        if IS_LEGACY_ROSBAGS and self._metadata.get("version") == "9":
            raise UserError(f"{path} is a bag of version 9, from Jazzy or later. {_PYTHON_UPGRADE_HINT}")

    @property
    def files(self) -> tuple[Path, ...]:
        """Every entry of the bag's directory, or its single storage file."""
        return tuple(self.path.iterdir()) if self.path.is_dir() else (self.path,)

    @property
    def distro(self) -> str:
        """The ROS distribution whose message layout the bag version implies: "foxy" or "humble".

        Foxy and Galactic both write version 4, and every distribution after Humble has Humble's layout.
        """
        version = self._metadata.get("version")
        return "foxy" if version in ("1", "2", "3", "4") else "humble"

    @contextmanager
    def open_reader(self) -> Iterator[Any]:
        """Yield an open rosbags `Reader`, which only the calling thread may use. Raise `UserError` on failure."""
        with self._translate_errors("cannot be opened"), _allow_empty_mcap_schemas():
            for file in self.files:
                _check_sqlite_size(file)
            reader: Any = (rosbag1 if self.is_ros1 else rosbag2).Reader(self.path)
            reader.open()
        with closing(reader):
            yield reader

    def iterate_messages(
        self, reader: Any, connections: Sequence[Any]
    ) -> Generator[tuple[Any, int, bytes], None, None]:
        """Yield the connection, the recording time in nanoseconds and the bytes of each message on `connections`.

        `reader` is the open rosbags reader.

        Raises:
            UserError: Reading fails, or the bag has fewer messages than its metadata lists.
        """
        message_count = 0
        expected_count = sum(connection.msgcount for connection in connections)
        with self._translate_errors("cannot be read to its end"):
            variants = connections if self.is_ros1 else _include_stored_qos_variants(reader, connections)
            for message in reader.messages(variants):
                message_count += 1
                yield message
        if message_count < expected_count:
            raise UserError(
                f"{self.path} is truncated or corrupt: it has {message_count} of its {expected_count} messages. "
                f"{self._recovery_hint}"
            )

    def select_image_connections(self, reader: Any, topic: str | None) -> list[Any]:
        """Return the connections of `reader` that have images on `topic`, or on the only image topic if it is None.

        Raises:
            UserError: No image topic matches, or `topic` is None and there are several.
        """
        image_connections = [
            connection
            for connection in reader.connections
            if _is_image_type(connection.msgtype) and connection.msgcount
        ]
        topics = sorted({connection.topic for connection in image_connections})
        if not topics:
            available = ", ".join(
                f"{connection.topic} ({connection.msgtype}, {connection.msgcount} messages)"
                for connection in reader.connections
            )
            raise UserError(f"{self.path} has no Image or CompressedImage messages. It has: {available or 'nothing'}.")
        if topic is None and len(topics) > 1:
            raise UserError(
                f"{self.path} has several image topics: {', '.join(topics)}. Choose one with --topic, or for the "
                "camera node with bag_topic."
            )
        requested = topics[0] if topic is None else f"/{topic.lstrip('/')}"
        matching = [
            connection for connection in image_connections if connection.topic.lstrip("/") == requested.lstrip("/")
        ]
        if not matching:
            hint = format_suggestion(requested, topics)
            raise UserError(f"{self.path} has no images on {requested}, only on {', '.join(topics)}.{hint}")
        return matching

    @contextmanager
    def _translate_errors(self, problem: str) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise
        except Exception as error:  # The parsers, SQLite and the decompressors each have their own exception types.
            if error.args == ("unknown",):
                raise UserError(
                    f"{self.path} has a topic whose type the recorder did not know, which rosbags cannot read in "
                    "SQLite. Convert it to MCAP with `ros2 bag convert`."
                ) from error
            cause = str(error).replace("; please report issue", "").rstrip(".") or type(error).__name__
            hints_by_cause = _ROS1_HINTS_BY_CAUSE if self.is_ros1 else _HINTS_BY_CAUSE
            hints = (hint for pattern, hint in hints_by_cause.items() if re.search(pattern, cause))
            hint = next(hints, f"It may be truncated. {self._recovery_hint}")
            raise UserError(f"{self.path} {problem}: {cause}. {hint}") from error


def check_sqlite_path(path: Path) -> None:
    """Raise `UserError` if `path` contains ?, # or %.

    rosbags inserts the path into a URI without escaping it, so SQLite would open a different file.
    """
    if not set("?#%").isdisjoint(str(path)):
        raise UserError(f"{path} contains ?, # or %, which is not supported in an SQLite bag's path. Use another name.")


def _is_image_type(message_type: str) -> bool:
    return message_type in IMAGE_TYPES or message_type.rpartition("/")[2] in VIDEO_MESSAGE_NAMES


@contextmanager
def _allow_empty_mcap_schemas() -> Iterator[None]:
    """Make rosbags treat an empty MCAP schema as absent, for the duration of the block.

    The recorder stores an empty schema with the encoding "unknown" for a type that it cannot look up. rosbags fails on
    that encoding, and has no option or hook for it.
    """
    if not hasattr(storage_mcap, "get_msgdef"):
        yield
        return
    with _SCHEMA_OVERRIDE_LOCK:
        get_msgdef = storage_mcap.get_msgdef
        storage_mcap.get_msgdef = lambda schema: get_msgdef(schema if schema and schema.data else None)
        try:
            yield
        finally:
            storage_mcap.get_msgdef = get_msgdef


def _include_stored_qos_variants(reader: Any, connections: Sequence[Any]) -> list[Any]:
    """Return `connections`, plus copies with the QoS and type hash that each storage file has for them.

    rosbags skips a topic whose QoS in a storage file differs from that in metadata.yaml, which is common in older bags.
    """
    storages = getattr(reader.storage, "storages", ())
    stored_connections = [connection for storage in storages for connection in storage.connections]
    variants = [
        listed._replace(ext=stored.ext, digest=stored.digest)
        for listed in connections
        for stored in stored_connections
        if (stored.topic, stored.msgtype) == (listed.topic, listed.msgtype)
    ]
    return [*connections, *variants]


def _check_sqlite_size(path: Path) -> None:
    """Raise `ValueError` for a partial last page, which SQLite would silently pad with zeros."""
    if path.suffix == ".db3":
        with open(path, "rb") as file:
            header = file.read(18)
        # A page size of 1 encodes 65,536.
        page_bytes = int.from_bytes(header[16:], "big") if header[16:] != b"\0\1" else 1 << 16
        if header.startswith(b"SQLite") and page_bytes and path.stat().st_size % page_bytes:
            raise ValueError(f"{path.name} ends within a page")
