"""Starts the nodes on a source, and records their output, for capture_cpu.py and stream_restarts.py."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable, Sequence

import rclpy
from rclpy.executors import SingleThreadedExecutor

import simulated_backend
from edgeyolo_ros.nodes.common.runner import create_node
from trials import ChildProcess, create_script_command

NETWORK_MS = 5
_OBJECT_COUNT = 5
_DETECTOR_SCRIPT = ("detector_node.py", "--simulate", NETWORK_MS, _OBJECT_COUNT)
_TIMEOUT_S = 30
_QUEUE_DEPTH = 100


class SourceHarness:
    """A subscriber node in this process, and nodes in child processes. `cleanup` destroys the subscriber node."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        simulated_backend.write_model(self.directory / "model.onnx")
        self._namespace = f"/edgeyolo_bench_{os.getpid()}"
        self._node = create_node(rclpy, "bench_subscriber", ["--ros-args", "-r", f"__ns:={self._namespace}"], cleanup)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        cleanup.callback(self._executor.shutdown)

    def start_camera(self, namespace: str, cleanup: ExitStack, **parameters: object) -> ChildProcess:
        return self._start_node([sys.executable, "-m", "edgeyolo_ros", "camera"], namespace, parameters, cleanup)

    def start_detector(
        self, namespace: str, cleanup: ExitStack, script: Sequence[object] = _DETECTOR_SCRIPT, **parameters: object
    ) -> ChildProcess:
        """Start a detector with a simulated network. `script` is a file name in this directory, and its arguments."""
        program = [*create_script_command(str(script[0])), *script[1:]]
        parameters = {"model": "model.onnx", "backend": "onnxruntime", **parameters}
        return self._start_node(program, namespace, parameters, cleanup)

    def subscribe(self, message_type: type, topic: str, callback: Callable[[Any], None]) -> None:
        self._node.create_subscription(message_type, topic, callback, _QUEUE_DEPTH)

    def spin_until(self, condition: Callable[[], object]) -> None:
        deadline_s = time.monotonic() + _TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline_s:
                sys.exit(f"The nodes gave no result within {_TIMEOUT_S} s.")
            self._executor.spin_once(timeout_sec=0.05)

    def spin_for(self, duration_s: float) -> None:
        end_time_s = time.monotonic() + duration_s
        while time.monotonic() < end_time_s:
            self._executor.spin_once(timeout_sec=0.05)

    def _start_node(
        self, program: list[object], namespace: str, parameters: dict[str, object], cleanup: ExitStack
    ) -> ChildProcess:
        command = [*program, "--ros-args", "--log-level", "error", "-r", f"__ns:={self._namespace}/{namespace}"]
        for name, value in parameters.items():
            command += ["-p", f"{name}:={json.dumps(value)}"]
        return ChildProcess(command, self.directory, cleanup)
