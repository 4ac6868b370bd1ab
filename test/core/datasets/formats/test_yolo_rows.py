"""Rows with keypoints, in datasets that declare no `kpt_shape`."""

import pytest

from edgeyolo_core.datasets.loader import read_dataset
from fixtures.datasets import collect_labels, write_files

BOX_ROW = "0 0.5 0.5 0.2 0.4"
EXPECTED_BOX = ("a", 40, 30, 60, 70)
# Two keypoints with visibility 1, or a pentagon that touches the right and bottom borders.
AMBIGUOUS_ROW = f"{BOX_ROW} 0.45 0.35 1 0.55 0.65 1"


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(*rows):
        files = {"classes.txt": "a"}
        for index, row in enumerate(rows):
            files.update({f"images/{index}.jpg": (100, 100), f"labels/{index}.txt": row})
        return read_dataset(write_files(tmp_path, files))

    return read_rows


@pytest.mark.parametrize(
    "keypoints",
    ["0.45 0.35 2", "0.45 0.35 1", "0.45 0.35 2 0.55 0.65 2", "0.0 0.0 0 0.55 0.65 2", "0.0 0.0 0 0.0 0.0 0"],
)
def test_keypoints_after_a_box_are_skipped(read_rows, keypoints):
    dataset = read_rows(f"{BOX_ROW} {keypoints}")
    assert (collect_labels(dataset), dataset.problems.errors) == ({"0.jpg": [EXPECTED_BOX]}, [])
    assert len(dataset.splits["train"].polygon_points) == 0


@pytest.mark.parametrize(
    ("other_row", "expected"),
    [(f"{BOX_ROW} 0.5 0.5 2 0.5 0.6 2", EXPECTED_BOX), ("0 0.1 0.2 0.5 0.2 0.3 0.6", ("a", 20, 35, 100, 100))],
)
def test_yolo_reader_infers_format_of_ambiguous_row_from_other_rows(read_rows, other_row, expected):
    dataset = read_rows(AMBIGUOUS_ROW, other_row)
    assert (collect_labels(dataset)["0.jpg"], dataset.problems.errors) == ([expected], [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (AMBIGUOUS_ROW, "the row could be a polygon or a box with keypoints. For keypoints, add `kpt_shape: [2, 3]`"),
        ("0 50 50 20 40 45 35 2", "50 is not a normalized coordinate"),
        (f"{BOX_ROW} 0.45 0.35 0.9", "8 numbers"),
    ],
)
def test_yolo_reader_reports_unresolved_ambiguous_row(read_rows, row, message):
    (error,) = read_rows(row, BOX_ROW).problems.errors
    assert f"0.txt, line 1: {message}" in error
