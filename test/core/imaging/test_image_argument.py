from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgeyolo_core import Detections, Frame, Tracker, UserError, annotate

EMPTY = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, int), ("cat",))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("photo.jpg", "is str, not an array. Read the file with cv2.imread"),
        (Path("photo.jpg"), "Read the file with cv2.imread"),
        (Image.new("RGB", (8, 8)), "Convert a PIL image"),
        (Frame("a.jpg", None, lambda: None), r"Pass frame\.image"),
        ([[1]], "is list, not an array"),
        (np.zeros((8, 8, 3), np.float32), "float32 .* range 0 to 255"),
        (np.zeros((8, 8, 3), np.uint16), "uint16 .* must be uint8"),
        (np.zeros((8, 8), np.uint8), "COLOR_GRAY2BGR"),
        (np.zeros((8, 8, 4), np.uint8), "COLOR_BGRA2BGR"),
        (np.zeros((3, 8, 8), np.uint8), "channels last"),
    ],
)
def test_invalid_image_error_names_the_conversion(image, message):
    with pytest.raises(UserError, match=message):
        annotate(image, EMPTY)
    with pytest.raises(UserError, match=message):
        Tracker()(EMPTY, 0.0, image)


def test_unread_image_is_rejected():
    with pytest.raises(UserError, match="Check that the file was read"):
        annotate(None, EMPTY)
