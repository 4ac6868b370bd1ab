import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from edgeyolo_core import Detection, Detections, Detections3D

BOXES = [[0, 1, 10, 11], [20, 21, 30, 31], [40, 41, 50, 51]]
DETECTIONS = Detections(
    np.float32(BOXES),
    np.float32([0.75, 0.5, 0.25]),
    np.array([1, 0, 1]),
    ("cat", "person", "dog"),
    track_id=np.array([7, 8, 9]),
    truncated=True,
    flow_variance=np.array([0.0, 1.0, 2.0]),
    image_wh=(64, 60),
)
UNTRACKED = Detections(DETECTIONS.xyxy, DETECTIONS.score, DETECTIONS.class_id, DETECTIONS.classes)
SELECTIONS = [
    (slice(1, None), [1, 2]),
    (slice(None, None, -1), [2, 1, 0]),
    (slice(5, 9), []),
    (np.array([True, False, True]), [0, 2]),
    ([False, True, False], [1]),
    ([2, 0, -1], [2, 0, 2]),
    (np.uint64([1]), [1]),
    (range(2), [0, 1]),
    (np.where([False, True, True]), [1, 2]),
    ([], []),
]


def create_detections_3d():
    located = Detections3D.create_unlocated(3)
    located.position[:2] = located.center[:2] = [[0, 0, 2], [1, 0, 3]]
    located.size[:2] = 0.5
    located.yaw[:] = [0, 1, 2]
    return located


def test_iteration_yields_rows_with_builtin_scalars():
    rows = [[row.name, row.class_id, row.score, row.xyxy.tolist(), row.track_id] for row in DETECTIONS]
    expected = [["person", 1, 0.75, BOXES[0], 7], ["cat", 0, 0.5, BOXES[1], 8], ["person", 1, 0.25, BOXES[2], 9]]
    assert json.loads(json.dumps(rows)) == expected
    assert [row.track_id for row in UNTRACKED] == [None] * 3


@pytest.mark.parametrize("index", [1, -2, np.int64(1), np.uint8(1), np.int32(-2)])
def test_integer_index_returns_one_row(index):
    assert DETECTIONS[index] == Detection("cat", 0.5, np.float32(BOXES[1]), 0, 8)
    assert UNTRACKED[index].track_id is None
    assert create_detections_3d()[index].position.tolist() == [1, 0, 3]


@pytest.mark.parametrize(("index", "expected_rows"), SELECTIONS)
def test_selection_keeps_columns_parallel_and_other_fields(index, expected_rows):
    selected = DETECTIONS[index]
    assert selected.xyxy.shape == (len(expected_rows), 4)
    assert selected.xyxy.tolist() == [BOXES[row] for row in expected_rows]
    assert selected.score.tolist() == [0.75 - 0.25 * row for row in expected_rows]
    assert selected.names == [["person", "cat", "person"][row] for row in expected_rows]
    assert (selected.track_id - 7).tolist() == selected.flow_variance.tolist() == expected_rows
    assert (selected.truncated, selected.image_wh, bool(selected)) == (True, (64, 60), bool(expected_rows))
    assert UNTRACKED[index].track_id is None
    selected_3d = create_detections_3d()[index]
    assert [row.yaw for row in selected_3d] == expected_rows
    assert [row.has_position for row in selected_3d] == [row < 2 for row in expected_rows]


def test_names_give_masks_and_remain_a_list():
    assert DETECTIONS[DETECTIONS.names == "person"].track_id.tolist() == [7, 9]
    assert DETECTIONS[DETECTIONS.names != "person"].track_id.tolist() == [8]
    assert DETECTIONS[(DETECTIONS.names == "person") & (DETECTIONS.score > 0.5)].track_id.tolist() == [7]
    assert DETECTIONS[np.isin(DETECTIONS.names, ["cat", "dog"])].track_id.tolist() == [8]
    empty = DETECTIONS[:0]
    assert len(empty[(empty.names == "person") & (empty.score > 0.5)]) == 0
    assert (DETECTIONS.names == ["person", "cat", "person"]) is True
    assert (DETECTIONS.names != ["person"]) is True
    assert (str(DETECTIONS[:1].names), json.dumps(DETECTIONS[:1].names)) == ("['person']", '["person"]')


@pytest.mark.parametrize(
    ("index", "error_type", "message"),
    [
        (3, IndexError, "3 is out of bounds"),
        (-4, IndexError, "-4 is out of bounds"),
        ([0, 3], IndexError, "3 is out of bounds"),
        (np.array([True, False]), IndexError, "mask has 2 elements, but there are 3 detections"),
        ("person", TypeError, r"detections\[detections.names == 'person'\]"),
        (True, TypeError, "index is True, but must be an integer"),
        (1.0, TypeError, "index is 1.0"),
        (None, TypeError, "index is None"),
        ((0, 1), TypeError, r"index is \(0, 1\)"),
        (np.ones((3, 4), bool), TypeError, r"bool array of shape \(3, 4\)"),
        (np.float32([0.5, 1]), TypeError, "float32 array"),
    ],
)
def test_invalid_index_names_the_cause(index, error_type, message):
    for detections in (DETECTIONS, create_detections_3d()):
        with pytest.raises(error_type, match=message):
            detections[index]


def test_equality_compares_values():
    assert (pickle.loads(pickle.dumps(DETECTIONS)) == DETECTIONS) is True
    assert pickle.loads(pickle.dumps(DETECTIONS[0])) == DETECTIONS[0]
    others = [DETECTIONS[:2], DETECTIONS[::-1], replace(DETECTIONS, track_id=None), replace(DETECTIONS, saturated=True)]
    assert DETECTIONS not in [*others, None, "person"]
    assert DETECTIONS[2] in DETECTIONS
    assert DETECTIONS[2] not in UNTRACKED
    assert create_detections_3d() == create_detections_3d() != create_detections_3d()[::-1]
    assert create_detections_3d()[2] == create_detections_3d()[2]


def test_repr_lists_rows_and_flags():
    assert repr(UNTRACKED[:0]) == "Detections([])"
    assert repr(DETECTIONS[:1]) == (
        "Detections([\n"
        "    Detection(name='person', score=0.75, xyxy=[0.0, 1.0, 10.0, 11.0], track_id=7),\n"
        "], truncated=True, carried=True)"
    )
    assert repr(create_detections_3d()[1:]) == (
        "Detections3D([\n"
        "    Detection3D(position=[1.00, 0.00, 3.00], size=[0.50, 0.50, 0.50]),\n"
        "    Detection3D(has_position=False),\n"
        "])"
    )


def test_repr_abbreviates_many_rows():
    assert repr(UNTRACKED[[0] * 300]).splitlines()[7:] == ["    ... 294 more", "])"]
