import pytest

pytest.importorskip("rapidjson")

from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation import matching
from edgeyolo_core.evaluation.matching import compute_confusion_matrix, match_detections
from edgeyolo_core.evaluation.thresholds import count_by_class, count_by_threshold
from fixtures.datasets import create_coco_content, write_files
from fixtures.evaluations import count_with_pycocotools, create_detections, write_random_scene


def list_pairs(counts):
    return list(zip(counts.true_positives.tolist(), counts.false_positives.tolist()))


@pytest.mark.parametrize(("seed", "pairs_per_chunk"), [(0, 500_000), (1, 100), (2, 7)])
def test_match_detections_counts_equal_pycocotools(tmp_path, monkeypatch, seed, pairs_per_chunk):
    pytest.importorskip("pycocotools")
    monkeypatch.setattr(matching, "_PAIRS_PER_CHUNK", pairs_per_chunk)
    dataset, detections, results = write_random_scene(tmp_path, seed, ("a", "b", "c", "without objects"))
    matches = match_detections(dataset.splits["train"], detections, range(4))
    assert list_pairs(count_by_class(matches, 4)) == list(count_with_pycocotools(tmp_path / "l.json", results).values())
    for percent in (25, 50, 51):
        expected = count_with_pycocotools(
            tmp_path / "l.json", [row for row in results if row["score"] >= percent / 100]
        )
        assert list_pairs(count_by_threshold(matches, 4)[:, percent - 1]) == list(expected.values())


@pytest.mark.parametrize(
    ("xyxy", "expected_is_false"),
    [((10, 10, 30, 50), [False]), ((10, 10, 29.9, 50), [True]), ((50, 60, 70, 70), []), ((49, 60, 70, 70), [True])],
    ids=["IoU 0.5", "IoU under 0.5", "half in ignored region", "under half in ignored region"],
)
def test_match_detections_includes_overlap_of_one_half(tmp_path, xyxy, expected_is_false):
    rows = "60,60,40,40,0,0,0,0\n10,10,40,40,1,4,0,0"
    dataset = read_dataset(write_files(tmp_path, {"annotations/1.txt": rows, "images/1.jpg": (100, 100)}))
    detections = create_detections(("car",), (0, 0.9, xyxy))
    matches = match_detections(dataset.splits["train"], [detections], [dataset.classes.index("car")])
    assert matches.is_false_positive.tolist() == expected_is_false


def test_compute_confusion_matrix_counts_each_box_once(tmp_path):
    labels = [{"bbox": [left, 0, 10, 10], "category_id": name} for left, name in ((0, 1), (20, 1), (40, 2), (60, 3))]
    content = create_coco_content(labels, [(1, "a"), (2, "b"), (3, "not evaluated")])
    dataset = read_dataset(write_files(tmp_path, {"l.json": content, "1.jpg": (100, 100)}))
    detections = create_detections(
        ("b", "a", "unknown"),
        # The first object is detected as both classes, and the second twice as the wrong one.
        *[(class_id, 0.9, (left, 0, left + 10, 10)) for class_id, left in ((0, 0), (1, 0), (0, 20), (0, 20), (2, 40))],
    )
    matches = match_detections(dataset.splits["train"], [detections], [1, 0, None])
    assert compute_confusion_matrix(matches, 3).tolist() == [[1, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0], [0, 2, 0, 0]]
