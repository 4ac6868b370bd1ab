"""Soak test: rounds of restarts, crashes, parameter changes and corrupt frames, with every result verified.

SOAK_FRAMES=100000 runs it at full length, which also checks memory growth. SOAK_TRANSPORT=compressed uses JPEG and PNG.

No process is suspended here. In Fast DDS 2.14, a process that is suspended while it holds the lock of a shared-memory
port blocks the other processes on the host for seconds, which the node cannot prevent.
"""

import os
import random
import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

pytest.importorskip("rclpy")

from std_srvs.srv import SetBool

from edgeyolo_ros.nodes.common.dds_profile import PROFILE_VARIABLES
from fixtures.loopback import LOOPBACK_PROFILE
from fixtures.paths import FAKES_DIRECTORY
from fixtures.ros import unpack_detection
from fixtures.soak_frames import SEGMENT_LENGTH, SoakFrame
from fixtures.waiting import wait_until

MIN_RESULT_COUNT = int(os.environ.get("SOAK_FRAMES", 1))
TRANSPORT = os.environ.get("SOAK_TRANSPORT", "raw")
RESULTS_PER_EVENT = 150 if MIN_RESULT_COUNT > 1 else 50
WARM_UP_ROUNDS = 5
# None of these values changes the expected detections.
PARAMETER_CHOICES = {
    "score_threshold": [0.25, 0.3, 0.2],
    "nms_iou": [0.5, 1, 0.3],
    "agnostic_nms": [True, False],
    "classes": [[""], ["red", "green", "blue"]],
    "max_detections": [300, 5],
    "max_rate_hz": [0, 500.0],
    "jpeg_long_side": [640, 320],
}


class SoakRunner:
    def __init__(self, harness, directory):
        self._harness = harness
        self._directory = directory
        self._rng = random.Random(8)
        self.detector = harness.start_detector(track="true", use_sim_time="true", image_transport=TRANSPORT)
        self.camera = None
        self._slow_subscriber = None
        self.counters = Counter()
        self._last_frame_index = -1
        self._last_track_ids = []
        self.peak_memory_mb_by_round = []
        self.segment_paths = []

    def run_round(self):
        events = [
            self._restart_camera,
            self._change_parameters,
            self._start_slow_subscriber,
            self._run_steady_state,
            self._stop_slow_subscriber,
            self._reload_model,
            self._toggle_enable,
            self._run_steady_state,
        ]
        self.peak_memory_mb_by_round.append(0)
        for event in events:
            event()
            self.check_results(RESULTS_PER_EVENT)
            self._sample_memory()
        self.counters["rounds"] += 1

    def check_results(self, min_count):
        """Verify at least `min_count` results, and all that are queued."""
        target_count = self.counters["results"] + min_count
        while self.counters["results"] < target_count or self._harness.results:
            wait_until(lambda: self._harness.results or self.detector.poll() is not None, 60)
            assert self.detector.poll() is None
            self._check_result(self._harness.results.pop(0))

    def _sample_memory(self):
        memory_mb = psutil.Process(self.detector.pid).memory_info().rss / 1e6
        self.peak_memory_mb_by_round[-1] = max(self.peak_memory_mb_by_round[-1], memory_mb)

    def stop_peer(self, process):
        """Stop `process` with SIGKILL or SIGINT, with equal probability."""
        for file in psutil.Process(process.pid).open_files():
            if match := re.fullmatch("(/dev/shm/fastrtps_[0-9a-f]+)_el", file.path):
                self.segment_paths += match.group(0, 1)
        process.send_signal(self._rng.choice([signal.SIGKILL, signal.SIGINT]))
        process.wait(30)

    def _check_result(self, result):
        frame = SoakFrame.from_index(int(result.header.frame_id), TRANSPORT)
        assert frame.index > self._last_frame_index
        assert not frame.corrupt_fields
        assert result.header == frame.header
        expected = frame.expected_detections
        assert [detection.header for detection in result.detections] == [frame.header] * len(expected)
        detections = sorted(result.detections, key=lambda detection: unpack_detection(detection).xyxy[1])
        assert [(class_name, xyxy) for class_name, _, xyxy in map(unpack_detection, detections)] == [
            (class_name, pytest.approx(xyxy, abs=0.1)) for class_name, xyxy in expected
        ]
        track_ids = [detection.id for detection in detections]
        assert len(set(track_ids) - {""}) == len(track_ids)
        is_next_in_segment = frame.index == self._last_frame_index + 1 and frame.index % SEGMENT_LENGTH != 0
        if track_ids and is_next_in_segment:
            self.counters["id kept" if track_ids[0] == self._last_track_ids[0] else "id changed"] += 1
        self.counters.update(["results", frame.encoding, "{}x{}".format(*frame.size_wh)])
        self._last_frame_index = frame.index
        self._last_track_ids = track_ids

    def _start_peer(self, *arguments, env=None):
        script_path = FAKES_DIRECTORY / "soak_peers.py"
        return self._harness.start_process(sys.executable, script_path, self._harness.namespace, *arguments, env=env)

    def _restart_camera(self):
        if self.camera:
            self.stop_peer(self.camera)
        first_index = (self.counters["rounds"] + 1) * 100_000
        self.camera = self._start_peer("camera", TRANSPORT, self._rng.choice(["reliable", "best_effort"]), first_index)

    def _change_parameters(self):
        for name, values in PARAMETER_CHOICES.items():
            assert self._harness.set_parameter(name, self._rng.choice(values)).successful
        assert not self._harness.set_parameter("score_threshold", 7).successful

    def _start_slow_subscriber(self):
        # Each subscriber gets its own port. Fast DDS may never deliver to one that reuses a killed process's port.
        participant_id = 40 + self.counters["rounds"] % 80
        profile = LOOPBACK_PROFILE.read_text().replace(
            "<rtps>", f"<rtps><participantID>{participant_id}</participantID>"
        )
        profile_path = self._directory / "subscriber.xml"
        profile_path.write_text(profile)
        environment = dict.fromkeys(PROFILE_VARIABLES, str(profile_path))
        self._slow_subscriber = self._start_peer("slow_subscriber", env=environment)
        wait_until(lambda: "received" in self._slow_subscriber.read_output(), 60)

    def _stop_slow_subscriber(self):
        self.stop_peer(self._slow_subscriber)

    def _reload_model(self):
        assert self._harness.set_parameter("model", str(self._harness.model)).successful
        wait_until(lambda: self.detector.read_output().count("The model is now") > self.counters["rounds"], 60)

    def _toggle_enable(self):
        assert self._harness.call_service(SetBool, "enable", data=False).success
        time.sleep(0.1)
        assert self._harness.call_service(SetBool, "enable", data=True).success

    def _run_steady_state(self):
        self.check_results(3 * RESULTS_PER_EVENT)
        self._sample_memory()


@pytest.fixture
def soak_runner(harness, tmp_path):
    runner = SoakRunner(harness, tmp_path)
    yield runner
    # A killed process leaks its shared-memory segment.
    for path in runner.segment_paths:
        Path(path).unlink(missing_ok=True)


@pytest.mark.timeout(300 + MIN_RESULT_COUNT // 10)
def test_detector_results_stay_correct_and_memory_stays_bounded_under_faults(harness, soak_runner):
    counters = soak_runner.counters
    peak_memory_mb = soak_runner.peak_memory_mb_by_round
    while counters["results"] < MIN_RESULT_COUNT:
        soak_runner.run_round()
        print(f"{counters['results']} results; peak memory {peak_memory_mb[-1]:.1f} MB", flush=True)
    soak_runner.stop_peer(soak_runner.camera)
    status = harness.wait_for_status(output_hz="0.0", input_hz="0.0")
    soak_runner.check_results(0)
    print(dict(counters), status, sep="\n")

    handled_count = sum(int(status[name]) for name in ("processed", "dropped", "skipped", "bad_frames"))
    assert handled_count == int(status["received"])
    assert int(status["bad_frames"]) > 0
    assert counters["id kept"] > 20 * counters["id changed"]
    assert "Traceback" not in soak_runner.detector.read_output()
    assert "stalled" not in {status["state"] for status in harness.get_statuses()}
    if len(peak_memory_mb) > WARM_UP_ROUNDS:
        assert max(peak_memory_mb[WARM_UP_ROUNDS:]) <= 1.05 * max(peak_memory_mb[:WARM_UP_ROUNDS])
    soak_runner.detector.terminate()
    assert soak_runner.detector.wait(30) == 0
