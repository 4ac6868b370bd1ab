import numpy as np
import pytest

from edgeyolo_core.tracking.association import compute_match_probabilities


def test_compute_match_probabilities_is_exact_without_cycles():
    # The matchings have the weights 1 (empty), 2, 3, 4 (one pair) and 2 x 4 (the outer pairs), which sum to 18.
    probabilities = compute_match_probabilities(np.array([0, 0, 1]), np.array([0, 1, 1]), np.array([2.0, 3.0, 4.0]))
    assert probabilities == pytest.approx([10 / 18, 3 / 18, 12 / 18])
