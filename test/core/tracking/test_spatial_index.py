import numpy as np
import pytest

from edgeyolo_core.tracking.spatial_index import find_points_in_boxes


@pytest.mark.parametrize(("point_count", "box_count"), [(0, 5), (5, 0), (20, 30), (300, 200), (1, 5000), (5000, 1)])
@pytest.mark.parametrize("max_side", [1, 10, 100])
def test_find_points_in_boxes_equals_exhaustive_search(point_count, box_count, max_side):
    random = np.random.default_rng(0)
    # Integer coordinates give ties, and points on the borders.
    points = random.integers(0, 40, (point_count, 2))
    corners = random.integers(-10, 50, (box_count, 2))
    xyxy = np.hstack([corners, corners + random.integers(0, max_side, (box_count, 2))])
    expected = [
        (point_index, box_index)
        for point_index, (x, y) in enumerate(points.tolist())
        for box_index, (left, top, right, bottom) in enumerate(xyxy.tolist())
        if left <= x <= right and top <= y <= bottom
    ]
    assert sorted(zip(*find_points_in_boxes(points, xyxy))) == expected
