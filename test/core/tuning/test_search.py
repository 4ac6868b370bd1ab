"""The search on simulated machines, whose best candidate is found by exhaustive search."""

import math
from dataclasses import dataclass, field
from typing import Callable

import pytest

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.tuning.search import Timing, search_settings
from edgeyolo_core.tuning.search_space import Candidate, InputLayout, SearchSpace
from edgeyolo_core.tuning.settings import TuningSettings

SIZES = [InputLayout(side**2, f"{side}x{side}", 0) for side in (128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)]
TILES = [InputLayout(count * 384**2, "auto", tile) for count, tile in ((5, 900), (10, 600), (17, 450), (26, 370))]
SPEEDUPS = {"fp32": 1, "fp16": 2, "int8": 3, "slow": 1, "fast": 1.5, "tensorrt": 10}
CPU_SPACE = SearchSpace(["slow", "fast"], ["fp32", "int8"], [SIZES, TILES], SIZES[4])
GPU_SPACE = SearchSpace(["tensorrt"], ["fp16", "fp32", "int8"], [SIZES, TILES], SIZES[4])


def compute_small_object_ap(layout):
    return 4 * math.log2(layout.pixel_count / 100**2) + (3 if layout.tile else 0)


def compute_large_object_ap(layout):
    """The maximum is at 384x384."""
    return 40 - math.log2(layout.pixel_count / 384**2) ** 2 * 3


@dataclass
class FakeMeasurer:
    compute_layout_ap: Callable
    failing_precision: str = ""
    confirmation_slowdown: float = 1
    timed: list = field(default_factory=list)
    evaluated: list = field(default_factory=list)

    def compute_period_ms(self, candidate):
        return 2 + candidate.layout.pixel_count / 5000 / SPEEDUPS[candidate.backend] / SPEEDUPS[candidate.precision]

    def compute_ap(self, candidate):
        return self.compute_layout_ap(candidate.layout) - (0.5 if candidate.precision == "int8" else 0)

    def measure_timing(self, candidate, is_confirmation=False):
        if candidate.precision == self.failing_precision:
            raise UserError(f"No {candidate.precision}.")
        self.timed.append(candidate)
        period_ms = self.compute_period_ms(candidate) * (self.confirmation_slowdown if is_confirmation else 1)
        return Timing(1000 / period_ms, period_ms)

    def evaluate_ap(self, candidate):
        self.evaluated.append(candidate)
        return self.compute_ap(candidate)


def run_search(space, measurer, rate_hz):
    return search_settings(space, measurer, TuningSettings(rate=rate_hz, headroom=0.2))


@pytest.mark.parametrize("space", [CPU_SPACE, GPU_SPACE], ids=["cpu", "gpu"])
@pytest.mark.parametrize("compute_layout_ap", [compute_small_object_ap, compute_large_object_ap])
@pytest.mark.parametrize("rate_hz", [1, 3, 7, 15, 30, 60, 120, 250])
def test_search_matches_exhaustive_search_and_evaluates_only_feasible_candidates(space, compute_layout_ap, rate_hz):
    measurer = FakeMeasurer(compute_layout_ap)
    feasible = [
        candidate
        for backend in space.backends
        for precision in space.precisions
        for candidate in (Candidate(backend, precision, layout) for layout in SIZES + TILES)
        if measurer.compute_period_ms(candidate) <= 800 / rate_hz
    ]
    selected, _ = run_search(space, measurer, rate_hz)
    assert selected.ap >= 0.99 * max(map(measurer.compute_ap, feasible))
    assert selected.candidate in measurer.evaluated
    assert set(measurer.evaluated) <= set(feasible)
    assert len(set(measurer.evaluated)) == len(measurer.evaluated)
    assert "slow" not in {candidate.backend for candidate in measurer.evaluated}


def test_search_builds_few_engines_and_skips_int8_when_rate_does_not_limit_ap():
    measurer = FakeMeasurer(compute_large_object_ap)
    selected, _ = run_search(GPU_SPACE, measurer, 30)
    assert selected.candidate == Candidate("tensorrt", "fp16", SIZES[4])
    assert {candidate.precision for candidate in measurer.timed} == {"fp16"}
    assert len({candidate.layout.input_size for candidate in measurer.timed}) == 4


def test_search_selects_lowest_latency_among_aps_within_one_percent():
    measurer = FakeMeasurer(lambda layout: {384**2: 80, 320**2: 79.9, 256**2: 79.5}.get(layout.pixel_count, 70))
    assert run_search(CPU_SPACE, measurer, 1)[0].candidate == Candidate("fast", "fp32", SIZES[2])


def test_search_continues_when_confirmation_is_too_slow():
    # At 50 Hz the limit is 16 ms. In INT8, 512x512 takes 13.7 ms, or 17.7 ms in the confirmation.
    measurer = FakeMeasurer(compute_small_object_ap, confirmation_slowdown=1.3)
    selected, trials = run_search(CPU_SPACE, measurer, 50)
    assert selected.candidate == Candidate("fast", "int8", SIZES[5])
    assert [trial.holds_rate for trial in trials if trial.candidate == Candidate("fast", "int8", SIZES[6])] == [False]


@pytest.mark.parametrize(("failing_precision", "rate_hz", "expected"), [("fp16", 5, "fp32"), ("int8", 200, "fp16")])
def test_search_uses_another_precision_after_failure(failing_precision, rate_hz, expected):
    selected, trials = run_search(GPU_SPACE, FakeMeasurer(compute_small_object_ap, failing_precision), rate_hz)
    assert selected.candidate.precision == expected
    assert [trial.error for trial in trials if trial.error] == [f"No {failing_precision}."]


def test_search_raises_error_when_no_candidate_runs():
    with pytest.raises(UserError, match="No fp32"):
        run_search(CPU_SPACE, FakeMeasurer(compute_small_object_ap, "fp32"), 30)


@pytest.mark.parametrize(("rate_hz", "precision", "period_ms"), [(400, "int8", 2.728), (5000, "fp32", 4.185)])
def test_search_times_fastest_candidate_when_rate_is_unreachable(rate_hz, precision, period_ms):
    measurer = FakeMeasurer(compute_small_object_ap)
    selected, trials = run_search(CPU_SPACE, measurer, rate_hz)
    fastest = max(trials, key=lambda trial: trial.rate_hz)
    assert (selected, measurer.evaluated) == (None, [])
    assert fastest.candidate == Candidate("fast", precision, SIZES[0])
    assert fastest.rate_hz == pytest.approx(800 / period_ms, rel=1e-3)
