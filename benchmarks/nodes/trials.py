"""Runs benchmark subjects as child processes, and measures one trial of each."""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import select
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, NamedTuple, NoReturn, Sequence

import numpy as np
from rclpy.executors import SingleThreadedExecutor
from vision_msgs.msg import Detection2DArray

from edgeyolo_core import UserError

_RESULT_TIMEOUT_S = 180
_WARM_UP_RESULT_COUNT = 4
_PIPELINE_STAGE_COUNT = 4
_MAX_QUEUED_RESULTS = 5000
_namespace_counter = itertools.count()


@dataclass(frozen=True)
class Subject:
    """A program to measure: a ROS node, or inference_loop.py."""

    name: str
    command: Sequence[object]
    """The command line. That of a node must end inside its ROS arguments."""
    is_node: bool = True


@dataclass(frozen=True)
class TrialResult:
    latencies_ms: np.ndarray
    result_rate_hz: float
    frame_rate_hz: float
    dropped_fraction: float
    detection_count: float
    cpu_ms_per_result: float


class Throughput(NamedTuple):
    result_rate_hz: float
    frame_rate_hz: float


class _ReceivedResult(NamedTuple):
    """Both times are on the monotonic clock, with which camera.py stamps its frames."""

    arrival_s: float
    stamp_s: float
    detection_count: int


def create_script_command(file_name: str) -> list[object]:
    return [sys.executable, Path(__file__).with_name(file_name)]


class ChildProcess:
    """A process that reads request lines on stdin and writes JSON response lines on stdout."""

    def __init__(self, command: Sequence[object], working_directory: Path, cleanup: ExitStack) -> None:
        self._arguments = [str(argument) for argument in command]
        self.start_time = time.monotonic()
        self._process = subprocess.Popen(
            self._arguments,
            cwd=working_directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Ctrl+C then reaches only the parent, which calls `stop`.
            start_new_session=True,
        )
        cleanup.enter_context(self._process)
        cleanup.callback(self.stop)
        # /proc reports CPU time in steps of 10 ms, which is the cost of several frames.
        self._cpu_clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(self._process.pid, ctypes.byref(self._cpu_clock))

    def send_request(self, *arguments: object) -> None:
        self.check_running()
        print(*arguments, file=self._process.stdin, flush=True)

    def has_response(self) -> bool:
        return bool(select.select([self._process.stdout], [], [], 0)[0])

    def read_response(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            self._raise_error("exited")
        return json.loads(line)

    def check_running(self, deadline: float = np.inf) -> None:
        """Raise `UserError` if the process has exited, or if the monotonic time is past `deadline`."""
        if self._process.poll() is not None:
            self._raise_error("exited")
        if time.monotonic() > deadline:
            self._raise_error(f"produced too few results in {_RESULT_TIMEOUT_S} s")

    def read_cpu_time_s(self) -> float:
        self.check_running()
        return time.clock_gettime(self._cpu_clock.value)

    def read_memory_mb(self, field: str) -> float:
        """Return `field` of /proc/PID/status: VmRSS for the resident memory, or VmHWM for its peak."""
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self._process.pid}/status").read_text().splitlines())
        return int(status[field].split()[0]) * 1024 / 1e6

    def has_loaded_torch(self) -> bool:
        return b"libtorch" in Path(f"/proc/{self._process.pid}/maps").read_bytes()

    def request_stop(self) -> None:
        """Tell the process to exit, without waiting for it. A second call does nothing."""
        if self._process.stdin.closed:
            return
        self._process.stdin.close()
        if "--ros-args" in self._arguments:
            self._process.terminate()

    def stop(self) -> None:
        self.request_stop()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _raise_error(self, failure: str) -> NoReturn:
        raise UserError(f"A benchmark process {failure}: {' '.join(self._arguments)}")


class InferenceLoopProcess(ChildProcess):
    """A subject that runs inference_loop.py, without ROS and without a camera."""

    def warm_up(self) -> None:
        self.run_trial(0, 0)

    def run_trial(self, _rate_hz: float, duration_s: float) -> TrialResult:
        start_cpu_s = self.read_cpu_time_s()
        self.send_request(duration_s)
        durations_s, detection_count = self.read_response()
        rate_hz = len(durations_s) / sum(durations_s)
        cpu_ms = (self.read_cpu_time_s() - start_cpu_s) * 1000 / len(durations_s)
        return TrialResult(np.array(durations_s) * 1000, rate_hz, rate_hz, 0.0, detection_count, cpu_ms)


class NodeProcess(ChildProcess):
    """A ROS node subject in `namespace`. `camera` publishes its frames, and `harness` receives its results."""

    def __init__(
        self, subject: Subject, namespace: str, camera: ChildProcess, harness: Harness, cleanup: ExitStack
    ) -> None:
        self._camera = camera
        self._image_topic = f"{namespace}/image"
        self._executor = harness.executor
        self._results: list[_ReceivedResult] = []
        # With raw=True, deserialization in the subscriber does not count toward the latency of the detector.
        subscription = harness.node.create_subscription(
            Detection2DArray, f"{namespace}/detections", self._on_result, _MAX_QUEUED_RESULTS, raw=True
        )
        cleanup.callback(harness.node.destroy_subscription, subscription)
        command = [*subject.command, "--log-level", "error", "-r", f"__ns:={namespace}"]
        super().__init__(command, harness.directory, cleanup)

    def measure_startup_time_s(self) -> float:
        """Return the time from the start of the process to its first result, with a 30 Hz camera."""
        while not self._results:
            self.check_running(self.start_time + _RESULT_TIMEOUT_S)
            self._publish_frames(30, 0.09)
        return self._results[0].arrival_s - self.start_time

    def warm_up(self) -> None:
        deadline = time.monotonic() + _RESULT_TIMEOUT_S
        while len(self._results) < _WARM_UP_RESULT_COUNT:
            self.check_running(deadline)
            self._publish_frames(30, 0.19)
        self._wait_for_pending_results()

    def run_trial(self, rate_hz: float, duration_s: float) -> TrialResult:
        """Publish frames at `rate_hz` for `duration_s`, and repeat that until there are at least three results."""
        self._results.clear()
        start_cpu_s = self.read_cpu_time_s()
        start_time = time.monotonic()
        frame_count = 0
        while len(self._results) < 3:
            self.check_running(start_time + duration_s + _RESULT_TIMEOUT_S)
            frame_count += self._publish_frames(rate_hz, duration_s)
        elapsed_s = time.monotonic() - start_time
        # After the camera stops, the subject no longer shares the cores with it, so later results are not timed.
        timed_count = len(self._results)
        self._wait_for_pending_results()
        arrivals_s, stamps_s, detection_counts = np.array(self._results[:timed_count]).T
        return TrialResult(
            latencies_ms=(arrivals_s - stamps_s) * 1000,
            result_rate_hz=(timed_count - 1) / (arrivals_s[-1] - arrivals_s[0]),
            frame_rate_hz=frame_count / elapsed_s,
            dropped_fraction=1 - len(self._results) / frame_count,
            detection_count=float(np.median(detection_counts)),
            cpu_ms_per_result=(self.read_cpu_time_s() - start_cpu_s) * 1000 / len(self._results),
        )

    def measure_throughput(self, rate_hz: float, duration_s: float) -> Throughput:
        """Publish frames at `rate_hz`, doubling `duration_s` until there are enough results.

        The results are read only afterward, so that the subscriber uses no CPU during the measurement.
        """
        self._results.clear()
        start_time = time.monotonic()
        self._camera.send_request(self._image_topic, rate_hz, min(duration_s, _MAX_QUEUED_RESULTS / rate_hz))
        frame_rate_hz = self._camera.read_response() / (time.monotonic() - start_time)
        self._drain_results(0.15)
        self.check_running()
        # The first frames fill the pipeline and the last drain it, so neither shows the steady-state rate.
        stamps_s = [result.stamp_s for result in self._results[_PIPELINE_STAGE_COUNT:-_PIPELINE_STAGE_COUNT]]
        if len(stamps_s) < _PIPELINE_STAGE_COUNT:
            # This raises once `duration_s` exceeds the timeout.
            self.check_running(time.monotonic() + _RESULT_TIMEOUT_S - duration_s)
            return self.measure_throughput(rate_hz, 2 * duration_s)
        return Throughput((len(stamps_s) - 1) / (stamps_s[-1] - stamps_s[0]), frame_rate_hz)

    def _publish_frames(self, rate_hz: float, duration_s: float) -> int:
        """Receive results while the camera publishes, and return the number of frames that it published."""
        self._camera.send_request(self._image_topic, rate_hz, duration_s)
        end_time = time.monotonic() + duration_s
        while not self._camera.has_response():
            self._executor.spin_once(timeout_sec=max(0.005, end_time - time.monotonic() - 1 / rate_hz))
        return self._camera.read_response()

    def _wait_for_pending_results(self) -> None:
        """Wait for the frames that are still in flight, so that they do not overlap with another subject's trial."""
        latency_s = min(result.arrival_s - result.stamp_s for result in self._results[-3:])
        self._drain_results(0.05 + 1.5 * latency_s)

    def _drain_results(self, idle_timeout_s: float) -> None:
        """Receive results until none has arrived for `idle_timeout_s`."""
        deadline = time.monotonic() + idle_timeout_s
        while time.monotonic() < deadline:
            result_count = len(self._results)
            self._executor.spin_once(timeout_sec=0.01)
            if len(self._results) > result_count:
                deadline = time.monotonic() + idle_timeout_s

    def _on_result(self, cdr: bytes) -> None:
        arrival_s = time.monotonic()
        seconds, nanoseconds, frame_id_length = struct.unpack_from("<iII", cdr, 4)
        padded_length = (frame_id_length + 3) // 4 * 4
        (detection_count,) = struct.unpack_from("<I", cdr, 16 + padded_length)
        self._results.append(_ReceivedResult(arrival_s, seconds + nanoseconds / 1e9, detection_count))


class Harness:
    """The subscriber `node` in this process. The camera and each subject run in child processes in `directory`."""

    def __init__(self, node: Any, directory: Path) -> None:
        self.node = node
        self.directory = directory
        self.executor = SingleThreadedExecutor()
        self.executor.add_node(node)

    @contextmanager
    def start_subjects(
        self, subjects: Sequence[Subject], image_path: Path, transport: str
    ) -> Iterator[list[NodeProcess | InferenceLoopProcess]]:
        # Unique namespaces keep a robot's nodes from receiving these detections.
        namespaces = [f"/edgeyolo_bench_{os.getpid()}/n{next(_namespace_counter)}" for _ in subjects]
        topics = [f"{namespace}/image" for namespace in namespaces]
        with ExitStack() as cleanup:
            camera_command = [*create_script_command("camera.py"), image_path, transport, *topics]
            camera = ChildProcess(camera_command, self.directory, cleanup)
            # An empty request waits until the camera is ready.
            camera.send_request(topics[0], 1, 0)
            camera.read_response()
            processes = [
                NodeProcess(subject, namespace, camera, self, cleanup)
                if subject.is_node
                else InferenceLoopProcess(subject.command, self.directory, cleanup)
                for subject, namespace in zip(subjects, namespaces)
            ]
            # These callbacks run first, so the subjects shut down concurrently.
            for process in processes:
                cleanup.callback(process.request_stop)
            yield processes
