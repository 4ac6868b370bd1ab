"""Runs a node as a child process, and exchanges serialized messages with it over DDS."""

from __future__ import annotations

import itertools
import os
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping, Sequence

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.serialization import serialize_message

_STARTUP_TIMEOUT_S = 60
_RESPONSE_TIMEOUT_S = 10
_WARM_UP_COUNT = 5
_STAMP = struct.Struct("<iI")
_namespace_counter = itertools.count()


def read_stamp(content: bytes, message_type: type) -> tuple[int, ...]:
    return _STAMP.unpack_from(content, _get_stamp_offset(message_type))


def replace_stamp(content: bytes, message_type: type, stamp: tuple[int, int]) -> bytes:
    """Return the serialized message `content` with its first stamp set to `stamp`, in seconds and nanoseconds."""
    offset = _get_stamp_offset(message_type)
    return b"".join((content[:offset], _STAMP.pack(*stamp), memoryview(content)[offset + _STAMP.size :]))


def _get_stamp_offset(message_type: type) -> int:
    # The stamp follows CDR's encapsulation header and, in a MarkerArray, the marker count.
    return 4 if hasattr(message_type, "header") else 8


@contextmanager
def start_node(
    command: Sequence[object], inputs: Mapping[str, Any], output_types: Mapping[str, type]
) -> Iterator[Callable[[], dict[str, bytes]]]:
    """Yield a function that publishes `inputs` with the next stamp, and returns the response on each output topic.

    `command` has Python's arguments, and ends inside the ROS arguments. Both mappings are by topic.
    """
    namespace = f"/benchmark_{os.getpid()}_{next(_namespace_counter)}"
    with ExitStack() as stack:
        context = rclpy.Context()
        context.init()
        stack.callback(context.shutdown)
        node = rclpy.create_node("client", namespace=namespace, context=context, start_parameter_services=False)
        stack.callback(node.destroy_node)
        executor = SingleThreadedExecutor(context=context)
        executor.add_node(node)
        arguments = [sys.executable, *map(str, command), "-r", f"__ns:={namespace}", "--log-level", "error"]
        process = stack.enter_context(subprocess.Popen(arguments))
        stack.callback(process.terminate)
        requests = [
            (node.create_publisher(type(message), topic, 1), serialize_message(message))
            for topic, message in inputs.items()
        ]
        responses: dict[str, tuple[tuple[int, ...], bytes]] = {}

        def store_response(topic: str, content: bytes) -> None:
            responses[topic] = read_stamp(content, output_types[topic]), content

        for topic, message_type in output_types.items():
            node.create_subscription(message_type, topic, partial(store_response, topic), 1, raw=True)
        frame_counter = itertools.count(30)

        def exchange_messages(timeout_s: float = _RESPONSE_TIMEOUT_S) -> dict[str, bytes]:
            responses.clear()
            stamp = divmod(next(frame_counter) * 10**9 // 30, 10**9)
            for publisher, content in requests:
                publisher.publish(replace_stamp(content, publisher.msg_type, stamp))
            deadline = time.monotonic() + timeout_s
            while [response_stamp for response_stamp, _ in responses.values()] != [stamp] * len(output_types):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{arguments} did not respond within {timeout_s} s.")
                executor.spin_once(timeout_sec=0.1)
            return {topic: content for topic, (_, content) in responses.items()}

        _warm_up(exchange_messages, process)
        yield exchange_messages


def _warm_up(exchange_messages: Callable[[float], object], process: subprocess.Popen) -> None:
    """Wait for `_WARM_UP_COUNT` consecutive responses. Messages are lost until DDS discovery has completed."""
    deadline = time.monotonic() + _STARTUP_TIMEOUT_S
    while True:
        try:
            for _ in range(_WARM_UP_COUNT):
                exchange_messages(0.5)
            return
        except TimeoutError:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
