"""A probe of a COCO model's input normalization: only with the correct one does it detect the sample image's person."""

from __future__ import annotations

import cv2
import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.export.verification import Reference
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.imaging.image_reader import read_image_file
from edgeyolo_core.structures.boxes import compute_pairwise_iou

# Normalized to the size of the sample image.
_PERSON_XYXY = np.array([[0.03, 0.03, 0.73, 0.99]])
_MIN_SCORE = 0.5
_MIN_IOU = 0.6


def is_person_detected(reference: Reference, size_wh: tuple[int, int]) -> bool:
    """Return whether the top box of class 0 is confident and overlaps the person, at the input size `size_wh`.

    `reference` runs the model on the bundled sample image.
    """
    try:
        # The wrong input range can overflow.
        with np.errstate(all="ignore"):
            (predictions,) = reference(cv2.resize(read_image_file(SAMPLE_IMAGE_PATH), size_wh)[None])
    except UserError:
        return False
    scores = predictions[:, 4] * predictions[:, 5]
    center, size = predictions[scores.argmax(), :4].reshape(2, 2) / size_wh
    xyxy = np.concatenate([center - size / 2, center + size / 2])
    return bool(scores.max() >= _MIN_SCORE and compute_pairwise_iou(xyxy[None], _PERSON_XYXY)[0, 0] >= _MIN_IOU)
