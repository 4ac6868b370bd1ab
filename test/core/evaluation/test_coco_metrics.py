import pytest

pytest.importorskip("faster_coco_eval")

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.evaluation.coco_metrics import build_coco_results, compute_coco_metrics, match_class_names
from fixtures.datasets import create_coco_content, write_files
from fixtures.evaluations import create_detections, write_random_scene

OBJECT_XYXY = (10, 10, 50, 50)
CROWD_XYXY = (60, 60, 90, 90)


@pytest.fixture
def dataset(tmp_path):
    """The first image has an object and a crowd region of class `c`. The second has no annotation."""
    labels = [{"bbox": [10, 10, 40, 40]}, {"bbox": [55, 55, 45, 45], "iscrowd": 1}]
    content = create_coco_content(labels, [(90, "c"), (1, "a"), (7, "b")], ["1.jpg", "2.jpg"])
    content["images"][1]["id"] = "frame two"
    return read_dataset(write_files(tmp_path, {"l.json": content, "1.jpg": (100, 100), "2.jpg": (100, 100)}))


@pytest.mark.parametrize(
    ("first_image_rows", "second_image_rows", "expected_ap"),
    [
        ([(0, 0.5, OBJECT_XYXY)], [], 100),
        ([(0, 0.5, OBJECT_XYXY)], [(0, 0.9, OBJECT_XYXY)], 50),
        ([(0, 0.9, CROWD_XYXY), (0, 0.5, OBJECT_XYXY)], [], 100),
        ([(0, 0.5, (10, 10, 50, 39))], [], 50),
        ([(1, 0.5, OBJECT_XYXY)], [], 0),
        ([], [], 0),
    ],
    ids=["true positive", "false positive", "inside crowd region", "IoU 0.725", "wrong class", "no detections"],
)
def test_compute_coco_metrics_matches_hand_computed_ap(dataset, first_image_rows, second_image_rows, expected_ap):
    classes = ("c", "unknown")
    metrics = compute_coco_metrics(
        dataset,
        dataset.splits["train"],
        [create_detections(classes, *first_image_rows), create_detections(classes, *second_image_rows)],
        classes,
    )
    assert metrics.overall["AP"] == pytest.approx(expected_ap)
    assert [(item.name, item.objects) for item in metrics.by_class] == [("c", 1)]
    assert metrics.overall["AP large"] is None


def test_compute_coco_metrics_skips_detections_in_ignored_region(tmp_path):
    rows = "55,55,45,45,0,0,0,0\n10,10,40,40,1,4,0,0"
    dataset = read_dataset(write_files(tmp_path, {"annotations/1.txt": rows, "images/1.jpg": (100, 100)}))
    boxes = create_detections(("car",), (0, 0.9, CROWD_XYXY), (0, 0.5, OBJECT_XYXY))
    assert compute_coco_metrics(dataset, dataset.splits["train"], [boxes], ["car"]).overall["AP"] == pytest.approx(100)


def test_build_coco_results_uses_dataset_image_and_category_ids(dataset):
    classes = ("b", "c")
    results = build_coco_results(
        dataset,
        dataset.splits["train"],
        [create_detections(classes, (1, 0.5, OBJECT_XYXY)), create_detections(classes, (0, 0.25, OBJECT_XYXY))],
    )
    assert results == [
        {"image_id": 1, "category_id": 90, "bbox": [10, 10, 40, 40], "score": 0.5},
        {"image_id": "frame two", "category_id": 7, "bbox": [10, 10, 40, 40], "score": 0.25},
    ]


def test_build_coco_results_uses_category_ids_of_each_split(tmp_path):
    label = [{"bbox": [10, 10, 40, 40]}]
    files = {
        "train/labels.json": create_coco_content(label, [(1, "a"), (2, "b"), (3, "c")]),
        "val/labels.json": create_coco_content(label, [(1, "b"), (3, "a")]),
        "train/1.jpg": (100, 100),
        "val/1.jpg": (100, 100),
    }
    dataset = read_dataset(write_files(tmp_path, files))
    boxes = [create_detections(("a", "b", "c"), (0, 0.75, OBJECT_XYXY), (1, 0.5, OBJECT_XYXY), (2, 0.25, OBJECT_XYXY))]
    ids = {
        name: [result["category_id"] for result in build_coco_results(dataset, split, boxes)]
        for name, split in dataset.splits.items()
    }
    assert ids == {"train": [1, 2, 3], "val": [3, 1]}


def test_match_class_names_ignores_case_unless_target_has_exact_match():
    assert match_class_names(["Person", "cone", "a", "A"], ["a", "person"]) == [1, None, 0, None]


def test_compute_coco_metrics_rejects_model_without_dataset_classes(dataset):
    with pytest.raises(UserError, match=r"The model has: x\. The dataset has: a, b, c"):
        compute_coco_metrics(dataset, dataset.splits["train"], [create_detections(("x",))] * 2, ["x"])


@pytest.mark.parametrize("seed", range(3))
def test_compute_coco_metrics_equals_pycocotools(tmp_path, seed):
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    from pycocotools.coco import COCO

    classes = ("a", "b", "c", "without objects")
    dataset, detections, results = write_random_scene(tmp_path, seed, classes)
    metrics = compute_coco_metrics(dataset, dataset.splits["train"], detections, classes)

    ground_truth = COCO(str(tmp_path / "l.json"))
    oracle = cocoeval.COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    oracle.params.maxDets = [1, 100, 10_000]
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    # pycocotools summarizes only its first metric at 100 detections.
    precision = oracle.eval["precision"][:, :, :-1, 0, -1] * 100
    expected_overall = [precision.mean(), *oracle.stats[[1, 2, 3, 4, 5, 8]] * 100]
    assert list(metrics.overall.values()) == pytest.approx(expected_overall, abs=1e-9)
    assert [item.ap for item in metrics.by_class] == pytest.approx([*precision.mean((0, 1)), None], abs=1e-9)
    assert [item.ap50 for item in metrics.by_class] == pytest.approx([*precision[0].mean(0), None], abs=1e-9)
