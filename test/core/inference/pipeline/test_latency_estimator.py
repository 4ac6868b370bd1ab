from types import SimpleNamespace

import pytest

from edgeyolo_core.inference.pipeline import latency_estimator
from edgeyolo_core.inference.pipeline.latency_estimator import LatencyEstimator

NOW = 100.0


@pytest.fixture(autouse=True)
def _frozen_clock(monkeypatch):
    monkeypatch.setattr(latency_estimator, "time", SimpleNamespace(perf_counter=lambda: NOW))


def create_estimator(durations_s, is_asynchronous=False):
    estimator = LatencyEstimator(is_asynchronous)
    for duration_s in durations_s:
        estimator.record_duration("frame", duration_s, wait_s=duration_s)
    return estimator


@pytest.mark.parametrize(
    ("durations_s", "expected_s"),
    [
        ([], 0),
        ([60], 0),
        ([60, 1, 1, 1], 0.9),
        ([1, 1, 9, 1, 1, 9, 1, 9], 0.9),
        ([1, 1, 0.1, 1, 1, 1, 1, 1], 0.9),
        ([9] * 8 + [1] * 3, 0.9),
    ],
)
def test_latency_estimate_ignores_slow_start_and_outliers(durations_s, expected_s):
    estimator = create_estimator(durations_s)
    estimator.record_start("frame", NOW)
    assert estimator.remaining_s == pytest.approx(expected_s)


def test_latency_estimate_of_queued_batch_includes_running_batch():
    estimator = create_estimator([1] * 8, is_asynchronous=True)
    estimator.record_start("frame", NOW)
    estimator.record_start("frame", NOW + 0.5, is_queued=True)
    assert estimator.remaining_s == pytest.approx(2 * 0.97)


def test_latency_estimate_is_independent_for_each_key():
    estimator = create_estimator([1] * 8, is_asynchronous=True)
    estimator.record_start("frame", NOW)
    estimator.record_start("tiles", NOW)
    assert estimator.remaining_s == 0


@pytest.mark.parametrize(
    ("is_asynchronous", "wait_s", "expected_s"), [(True, 0.002, 0.97), (True, 0, 0.485), (False, 0, 0.9)]
)
def test_latency_estimate_decreases_if_asynchronous_output_was_already_ready(is_asynchronous, wait_s, expected_s):
    estimator = create_estimator([1] * 8, is_asynchronous)
    for _ in range(3):
        estimator.record_duration("frame", 1, wait_s)
    estimator.record_start("frame", NOW)
    assert estimator.remaining_s == pytest.approx(expected_s)
