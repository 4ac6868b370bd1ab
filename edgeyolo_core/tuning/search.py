"""The search algorithm, which measures as few candidates as it can.

It assumes that the frame period grows with the pixel count, and that AP has one maximum in each series of layouts. So
it is hill climbing, in which a candidate is timed first and evaluated only if it holds the rate.
"""

from __future__ import annotations

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from edgeyolo_core.common.atomic_write import WriteError
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.tuning.search_space import Candidate, InputLayout, SearchSpace
from edgeyolo_core.tuning.settings import TuningSettings

log = logging.getLogger(__name__)

# APs within this fraction of the best are considered equal to it.
_AP_TOLERANCE = 0.01
# The ratio of pixel counts in one step of hill climbing. Over a smaller step, the change in AP is mostly noise.
_STEP_PIXEL_RATIO = 1.7
# A candidate is not timed if its estimated rate is below this fraction of the required one.
_MIN_ESTIMATED_RATE_FRACTION = 0.8
# An upper bound on the speedup of INT8 over a float precision.
_MAX_INT8_SPEEDUP = 4
# The bounds of the exponent in the model: period = constant x pixel_count ** exponent.
_PERIOD_EXPONENT_RANGE = (0.25, 1.0)


class Timing(NamedTuple):
    """A saturated node's estimated `throughput_hz`, and the mean `latency_ms` of a frame's pipeline stages."""

    throughput_hz: float
    latency_ms: float


class Measurer(Protocol):
    """The measurements that the search needs."""

    def measure_timing(self, candidate: Candidate, is_confirmation: bool = False) -> Timing:
        """Time `candidate`, anew and for longer if `is_confirmation`. Raise `UserError` if it cannot run."""

    def evaluate_ap(self, candidate: Candidate) -> float:
        """Return the COCO AP of `candidate`, in percent."""


@dataclass
class Trial:
    """The measurements of one candidate.

    Attributes:
        candidate: The settings.
        rate_hz: The throughput less the headroom, or 0 after an error.
        latency_ms: The latency of one frame, or 0 after an error.
        holds_rate: Whether `rate_hz` reaches the required rate.
        error: The reason that the candidate cannot run, or "".
        ap: The AP in percent, or None if it was not evaluated.
    """

    candidate: Candidate
    rate_hz: float = 0.0
    latency_ms: float = 0.0
    holds_rate: bool = False
    error: str = ""
    ap: float | None = None


def search_settings(
    space: SearchSpace, measurer: Measurer, settings: TuningSettings
) -> tuple[Trial | None, list[Trial]]:
    """Search `space` for the best AP at `settings.rate`. Of equal APs, select the lowest latency.

    Returns:
        The selected trial, or None if none holds the rate, and all trials in the order of their measurement.

    Raises:
        UserError: No candidate can run, or an evaluation failed.
    """
    search = _Search(space, measurer, settings)
    while True:
        search.search_precisions()
        selected = search.select_trial()
        # The selection favors timings that were fast by chance, and a resumed search has old ones.
        if selected is None or search.confirm_timing(selected):
            break
    trials = list(search.trials.values())
    if all(trial.error for trial in trials):
        raise UserError(trials[0].error)
    return selected, trials


class _Search:
    def __init__(self, space: SearchSpace, measurer: Measurer, settings: TuningSettings) -> None:
        self._space = space
        self._measurer = measurer
        self._settings = settings
        self.trials: dict[Candidate, Trial] = {}

    def search_precisions(self) -> None:
        """Search the first precision that runs, and then INT8 if more speed could increase the AP."""
        space = self._space
        has_searched = False
        for precision in space.precisions:
            if precision == "int8" and len(space.precisions) > 1:
                should_search = has_searched and self._can_int8_increase_ap()
            else:
                should_search = not has_searched
            if not should_search:
                continue
            layout = self._get_start_layout()
            trials = [self._time_candidate(Candidate(backend, precision, layout)) for backend in space.backends]
            fastest = max(trials, key=lambda trial: trial.rate_hz)
            if fastest.error:
                continue
            has_searched = True
            for layouts in space.layout_series:
                self._search_series([replace(fastest.candidate, layout=layout) for layout in layouts])

    def select_trial(self) -> Trial | None:
        """Return the trial with the lowest latency among those with the best AP, or None if none holds the rate."""
        trials = self._list_evaluated_trials()
        min_ap = max((trial.ap or 0 for trial in trials), default=0) * (1 - _AP_TOLERANCE)
        best_trials = [trial for trial in trials if (trial.ap or 0) >= min_ap]
        return min(best_trials, key=lambda trial: trial.latency_ms, default=None)

    def confirm_timing(self, trial: Trial) -> bool:
        """Replace the timing of `trial` with a new and longer one, and return whether it still holds the rate."""
        self._record_timing(trial, self._measurer.measure_timing(trial.candidate, is_confirmation=True))
        return trial.holds_rate

    def _search_series(self, series: list[Candidate]) -> None:
        """Climb to the maximum AP among those of `series`, in ascending pixel count, that hold the rate."""
        start_index = self._find_feasible_index(series)
        if start_index is None:
            return
        index = start_index
        best_ap = self._evaluate_candidate(series[index])
        while index + 1 < len(series):
            next_index = max(index + 1, self._estimate_feasible_index(series, index, _STEP_PIXEL_RATIO))
            if not self._should_time(series[next_index]):
                break
            if not self._time_candidate(series[next_index]).holds_rate:
                series = series[:next_index]
            elif (ap := self._evaluate_candidate(series[next_index])) > best_ap:
                index, best_ap = next_index, ap
            else:
                break
        index = start_index
        while index > 0 and self._evaluate_candidate(series[index]) >= best_ap * (1 - _AP_TOLERANCE):
            index = min(index - 1, _find_index(series, series[index].layout.pixel_count / _STEP_PIXEL_RATIO) + 1)
            if not self._time_candidate(series[index]).holds_rate:
                break
            best_ap = max(best_ap, self._evaluate_candidate(series[index]))

    def _find_feasible_index(self, series: list[Candidate]) -> int | None:
        """Return the index of a candidate that holds the rate, descending from the start layout's pixel count."""
        index = max(0, _find_index(series, self._get_start_layout().pixel_count))
        while True:
            # The smallest layout is always timed, since it has the best rate that can be reached.
            is_smallest = series[index].layout == self._space.layout_series[0][0]
            is_timed = is_smallest or self._should_time(series[index])
            if is_timed and self._time_candidate(series[index]).holds_rate:
                return index
            if index == 0:
                return None
            index = self._estimate_feasible_index(series, index - 1, 1)

    def _estimate_feasible_index(self, series: list[Candidate], index: int, max_pixel_ratio: float) -> int:
        """Return the last index that should hold the rate, or 0, up to `max_pixel_ratio` x the pixels at `index`."""
        max_index = _find_index(series, series[index].layout.pixel_count * max_pixel_ratio)
        indices = range(max_index, 0, -1)
        return next((index for index in indices if self._estimate_rate_hz(series[index]) >= self._settings.rate), 0)

    def _should_time(self, candidate: Candidate) -> bool:
        return self._estimate_rate_hz(candidate) >= self._settings.rate * _MIN_ESTIMATED_RATE_FRACTION

    def _estimate_rate_hz(self, candidate: Candidate) -> float:
        """Extrapolate from the nearest trial with the same backend and precision, by a power law fitted to all."""
        if candidate in self.trials:
            return self.trials[candidate].rate_hz
        samples = [
            (trial.candidate.layout.pixel_count / candidate.layout.pixel_count, trial.rate_hz)
            for trial in self.trials.values()
            if replace(trial.candidate, layout=candidate.layout) == candidate and not trial.error
        ]
        log_ratios, log_rates = np.log(samples).T
        slope = np.polyfit(log_ratios, log_rates, 1)[0] if np.ptp(log_ratios) else -1
        nearest_index = np.abs(log_ratios).argmin()
        exponent = np.clip(-slope, *_PERIOD_EXPONENT_RANGE)
        return float(np.exp(log_rates[nearest_index] + exponent * log_ratios[nearest_index]))

    def _get_start_layout(self) -> InputLayout:
        """Return the layout with the best AP, or that with the best rate once none has held it, or the initial one."""
        if trials := self._list_evaluated_trials():
            return max(trials, key=lambda trial: trial.ap or 0).candidate.layout
        layouts = [trial.candidate.layout for trial in self.trials.values() if not trial.error]
        return min(layouts, default=self._space.initial_layout)

    def _can_int8_increase_ap(self) -> bool:
        """Return whether the rate limits the AP. Quantization takes minutes, and cannot increase the AP otherwise."""
        trials = self._list_evaluated_trials()
        if not trials:
            max_rate_hz = max(trial.rate_hz for trial in self.trials.values())
            is_reachable = max_rate_hz * _MAX_INT8_SPEEDUP >= self._settings.rate
            if not is_reachable:
                log.info("Skipping INT8, which is at most %d times as fast.", _MAX_INT8_SPEEDUP)
            return is_reachable
        best_layout = self._get_start_layout()
        series = next(layouts for layouts in self._space.layout_series if best_layout in layouts)
        max_pixel_count = max(layouts[-1].pixel_count for layouts in self._space.layout_series)
        # Half a step beyond the best layout in its series, a lower AP shows that the maximum has been passed.
        min_pixel_count = min(best_layout.pixel_count * _STEP_PIXEL_RATIO**0.5, max_pixel_count)
        layouts = [trial.candidate.layout for trial in trials]
        if any(layout.pixel_count >= min_pixel_count for layout in layouts if layout in series):
            log.info("Skipping INT8, since the rate does not limit the AP.")
            return False
        return True

    def _list_evaluated_trials(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.holds_rate and trial.ap is not None]

    def _time_candidate(self, candidate: Candidate) -> Trial:
        if candidate not in self.trials:
            trial = self.trials[candidate] = Trial(candidate)
            try:
                self._record_timing(trial, self._measurer.measure_timing(candidate))
            except WriteError:
                raise
            except UserError as error:
                trial.error = str(error)
                log.info("%s: failed", candidate)
        return self.trials[candidate]

    def _record_timing(self, trial: Trial, timing: Timing) -> None:
        trial.rate_hz = timing.throughput_hz * (1 - self._settings.headroom)
        trial.latency_ms = timing.latency_ms
        trial.holds_rate = trial.rate_hz >= self._settings.rate
        suffix = "" if trial.holds_rate else ", too slow"
        log.info("%s: %.1f ms, %.1f Hz%s", trial.candidate, trial.latency_ms, trial.rate_hz, suffix)

    def _evaluate_candidate(self, candidate: Candidate) -> float:
        trial = self.trials[candidate]
        if trial.ap is None:
            trial.ap = self._measurer.evaluate_ap(candidate)
            log.info("%s: AP %.1f", candidate, trial.ap)
        return trial.ap


def _find_index(series: list[Candidate], max_pixel_count: float) -> int:
    """Return the index of the last candidate with at most `max_pixel_count` pixels, or -1."""
    return bisect_right([candidate.layout.pixel_count for candidate in series], max_pixel_count) - 1
