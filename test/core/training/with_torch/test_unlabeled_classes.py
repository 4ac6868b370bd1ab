"""A class that one of several merged datasets does not define, from the merge to the loss and the metrics."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.datasets.loader import read_datasets
from edgeyolo_core.datasets.merging import merge_datasets
from edgeyolo_core.datasets.training_data import list_training_warnings
from edgeyolo_core.evaluation.coco_metrics import compute_coco_metrics
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.training.assigners.base import AssignerOptions
from edgeyolo_core.training.assigners.batch_assignment import assign_batch
from edgeyolo_core.training.data.augmentation import AugmentationSettings, Augmenter
from edgeyolo_core.training.data.batch_loader import convert_to_targets
from fixtures.datasets import create_coco_content, write_files
from fixtures.heads import decode_zero_logits

CONE, CUBE = 0, 1


@pytest.fixture
def dataset(tmp_path):
    """Image 0 has a cone and a crowd of cones. Image 1, whose dataset does not define cone, and image 2 are empty."""
    labels = [{"bbox": [0, 0, 16, 16]}, {"bbox": [48, 48, 16, 16], "iscrowd": 1}]
    content = create_coco_content(labels, [(1, "cone"), (2, "cube")])
    content["images"][0].update(width=64, height=64)
    paths = [
        write_files(tmp_path / "both", {"l.json": content, "1.jpg": (64, 64)}),
        write_files(tmp_path / "cubes", {"classes.txt": "cube", "2.png": (64, 64), "2.txt": ""}),
        write_files(tmp_path / "background", {"3.png": (32, 32)}),
    ]
    return merge_datasets(read_datasets(paths))


@pytest.mark.parametrize(
    ("image_index", "predicted_class", "expected_ignored_count"),
    # The crowd covers 4 + 1 of the 64 + 16 + 4 cell centers.
    [(0, CONE, 5), (0, CUBE, 5), (1, CONE, 84), (1, CUBE, 0), (2, CONE, 0)],
)
def test_cell_is_not_background_if_it_predicts_unlabeled_class(
    dataset, image_index, predicted_class, expected_ignored_count
):
    augmenter = Augmenter(ResizedImageCache(dataset.splits["train"], (64, 64)), AugmentationSettings())
    labels = augmenter.render_letterboxed_sample(image_index, np.empty((64, 64, 3), np.uint8), np.random.default_rng(0))
    prediction = decode_zero_logits("edgeyolo")
    prediction.classes[..., predicted_class] = 1
    assignment = assign_batch(prediction, [convert_to_targets(labels)], "simota", AssignerOptions(0.2))
    assert (assignment.loss_mask == 0).sum() == expected_ignored_count


@pytest.mark.parametrize(("image_index", "expected_ap"), [(1, 100), (2, 50)])
def test_detection_of_unlabeled_class_is_no_false_positive(dataset, image_index, expected_ap):
    def create_detections(*scores):
        xyxy = np.tile([0.0, 0, 16, 16], (len(scores), 1))
        return Detections(xyxy, np.array(scores), np.full(len(scores), CONE), dataset.classes)

    detections = [create_detections(0.5), create_detections(), create_detections()]
    detections[image_index] = create_detections(0.9)
    metrics = compute_coco_metrics(dataset, dataset.splits["train"], detections, dataset.classes)
    assert metrics.overall["AP"] == pytest.approx(expected_ap)


def test_empty_image_with_unlabeled_class_counts_as_background_image(dataset):
    assert list_training_warnings([], merge_datasets(dataset.parts[:2])) == []
