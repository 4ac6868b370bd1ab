import cv2
import numpy as np
import pytest

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.tracking.appearance import compute_descriptor_distances, compute_descriptors

RED, BLUE = (0, 0, 200), (200, 0, 0)


def test_descriptors_compare_stripes_in_a_reduced_decode():
    image = np.zeros((400, 1280, 3), np.uint8)
    for index, (top_color, bottom_color) in enumerate([(RED, BLUE), (RED, BLUE), (RED, RED), (BLUE, RED)]):
        image[:200, 320 * index :], image[200:, 320 * index :] = top_color, bottom_color
    lazy_image = LazyImage((1280, 400), lambda size_wh: cv2.resize(image, size_wh))
    descriptors = compute_descriptors(lazy_image, np.float32([[320 * i, 0, 320 * i + 320, 400] for i in range(4)]))
    assert compute_descriptor_distances(descriptors[:1], descriptors) == pytest.approx([0, 0, 0.5**0.5, 1], abs=0.01)


def test_compute_descriptors_accepts_empty_and_outside_boxes():
    image = LazyImage.from_image(np.zeros((1, 1, 3), np.uint8))
    assert compute_descriptors(image, np.float32([[1, 1, 1, 1], [-9, -9, 50, 50]])).sum(1) == pytest.approx([1, 1])
