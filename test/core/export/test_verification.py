import numpy as np
import pytest

from edgeyolo_core.export.verification import describe_mismatch

# Box center, box size, objectness and two class probabilities. The scores are 0.4, 0.72 and 0.00002.
PREDICTIONS = np.array([[10, 10, 4, 4, 0.5, 0.8, 0.1], [50, 50, 20, 10, 0.8, 0.2, 0.9], [90, 9, 2, 2, 1e-4, 0.2, 0.1]])
CANDIDATES = np.array([[40, 45, 60, 55, 0.72, 1], [8, 8, 12, 12, 0.4, 0], [89, 8, 91, 10, 2e-5, 0], [-1] * 6])


@pytest.mark.parametrize("count", [2, 4])
def test_describe_mismatch_accepts_top_candidates(count):
    assert describe_mismatch(CANDIDATES[:count], PREDICTIONS) == ""


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (0, 0, 40.5, "candidate 0 has a box or class"),
        (1, 3, 12.5, "candidate 1 has a box or class"),
        (1, 2, np.nan, "candidate 1 has a box or class"),
        (0, 5, 0, "candidate 0 has a box or class"),
        (0, 4, 0.71, "scores"),
        (2, 4, 1e-5, "scores"),
        (3, 4, 0, "more candidates"),
    ],
)
def test_describe_mismatch_reports_wrong_value(row, column, value, message):
    candidates = CANDIDATES.copy()
    candidates[row, column] = value
    assert message in describe_mismatch(candidates, PREDICTIONS)
