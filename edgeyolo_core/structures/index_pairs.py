"""Sparse pairs of indices, as two parallel arrays: their enumeration from ranges, and their one-to-one assignment."""

from __future__ import annotations

import numpy as np


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range index and the value of each integer in the half-open ranges from `starts` to `stops`."""
    lengths = np.maximum(stops - starts, 0)
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return range_indices, np.arange(len(range_indices)) + (starts - np.cumsum(lengths) + lengths)[range_indices]


def assign_greedily(sources: np.ndarray, targets: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return those pair indices in `order` whose items in `sources` and `targets` no earlier accepted pair has."""
    accepted, used_sources, used_targets = [], set(), set()
    for index, source, target in zip(order.tolist(), sources[order].tolist(), targets[order].tolist()):
        if source not in used_sources and target not in used_targets:
            accepted.append(index)
            used_sources.add(source)
            used_targets.add(target)
    return np.array(accepted, np.intp)
