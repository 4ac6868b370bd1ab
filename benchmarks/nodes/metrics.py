"""The results of the node benchmark. The dataclass field names are the keys of the `--json` output."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import median
from typing import Sequence


@dataclass(frozen=True)
class Scenario:
    """The camera and network under which the subjects are compared."""

    camera_wh: tuple[int, int]
    transport: str
    rate_hz: float
    network: str
    network_ms: int | None = None
    """The inference time. This and `objects` are set only if the network is simulated."""
    objects: int | None = None

    @property
    def camera_description(self) -> str:
        width, height = self.camera_wh
        return f"{width}x{height} {self.transport}"

    def __str__(self) -> str:
        text = f"{self.network}; {self.camera_description}"
        if self.rate_hz:
            text += f" at {self.rate_hz:.3g} Hz"
        if self.objects is not None:
            text += f", {self.objects} objects"
        return text


@dataclass(frozen=True)
class SubjectMetrics:
    """The metrics of one benchmark subject in one scenario. Each list has one value per round."""

    contender: str
    """The name of the subject."""
    p50_ms: list[float]
    p99_ms: float
    samples: int
    growth: float
    """The median latency in the last third of a trial, divided by that in the first third."""
    dropped: float
    """The fraction of the published frames that got no result."""
    saturated_hz: list[float]
    saturating_camera_hz: float | None
    cpu_ms: float
    """The CPU time per result."""
    peak_mb: float
    detections: float
    imports_torch: bool


@dataclass(frozen=True)
class ComparisonResult:
    """The metrics of all subjects in one scenario, indexed by subject name."""

    scene: Scenario
    rows: list[SubjectMetrics]

    def __getitem__(self, subject_name: str) -> SubjectMetrics:
        return next(row for row in self.rows if row.contender == subject_name)


@dataclass(frozen=True)
class SummaryMetric:
    """A derived value: `what` is its label, and `value` is the median of `by_round`."""

    what: str
    value: float
    by_round: list[float]

    @classmethod
    def from_values(cls, label: str, values: Sequence[float]) -> SummaryMetric:
        return cls(label, median(values), list(values))

    @classmethod
    def from_ratios(cls, label: str, numerators: Sequence[float], denominators: Sequence[float]) -> SummaryMetric:
        """Divide within each round, because the speed of the machine varies between rounds."""
        ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators)]
        return cls.from_values(label, ratios)


@dataclass
class PartResult:
    """The results of one of `--parts`: its comparisons (`contests`) and summary metrics (`findings`)."""

    part: str
    method: str
    contests: list[ComparisonResult] = field(default_factory=list)
    findings: list[SummaryMetric] = field(default_factory=list)
