"""Detections in synthetic thermal frames with an outlier region: thermal_levels.py MODEL IMAGE_DIRECTORY.

Each image becomes centikelvin from 15 to 35 C, with noise. It is converted to 8 bits by those true levels, and by the
automatic ones. The result is how many of the true levels' detections the automatic levels reproduce.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from edgeyolo_core import Detector
from edgeyolo_core.imaging.bit_depth import BitDepthConverter
from edgeyolo_core.structures.boxes import compute_pairwise_iou

# In centikelvin.
BLACK_LEVEL = 28815
WHITE_LEVEL = 30815
COLD_BACKGROUND = 27000
NOISE_STD = 4

OBJECT_SIDE_PIXELS = 80
MIN_IOU = 0.5


def create_smooth_region(random, shape, low, high):
    field = cv2.resize(random.rand(6, 6), shape[::-1], interpolation=cv2.INTER_CUBIC)
    return low + (high - low) * field.clip(0, 1)


def replace_corner(random, scene, fraction, low, high):
    height, width = (np.multiply(scene.shape, fraction**0.5) + 0.5).astype(int).tolist()
    scene = scene.copy()
    scene[:height, :width] = create_smooth_region(random, (height, width), low, high)
    return scene


def create_scenes(random, scene, xyxy):
    """Yield each variant's name and values. `xyxy` are the detections in the unaltered image, highest score first."""
    height, width = scene.shape
    yield "None", scene
    yield "0.2% at 300 C", replace_corner(random, scene, 0.002, 57315, 57315)
    yield "0.2% invalid", replace_corner(random, scene, 0.002, 0, 0)
    yield "An engine, 3%", replace_corner(random, scene, 0.03, 35000, 39000)
    yield "A fire, 15%", replace_corner(random, scene, 0.15, 40000, 65000)
    yield "A cold sky, 50%", np.vstack([np.linspace([23000] * width, 26000, height), scene])
    yield "Invalid borders, 33%", np.pad(scene, ((0, 0), (width // 4, width // 4)))
    yield "Patches without a lidar return", scene * (cv2.resize(random.rand(12, 12), (width, height)) < 0.7)
    for left, top, right, bottom in np.ceil(xyxy[:1]).astype(int):
        scale = OBJECT_SIDE_PIXELS / max(bottom - top, right - left)
        crop = cv2.resize(scene[top:bottom, left:right], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        cold = np.full((320, 416), float(COLD_BACKGROUND))
        cold[150 : 150 + crop.shape[0], 200 : 200 + crop.shape[1]] = crop
        yield "One small object on a cold background", cold
        yield "The same, with a fire of 3%", replace_corner(random, cold, 0.03, 45000, 65000)


def count_detections(detector, paths):
    """Return, for each variant, the number of reference detections and how many of them are reproduced."""

    def detect_boxes(gray):
        return detector(cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR)).xyxy

    random = np.random.RandomState(0)
    counts = {}
    for path in paths:
        gray = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        for name, scene in create_scenes(
            random, BLACK_LEVEL + gray * ((WHITE_LEVEL - BLACK_LEVEL) / 255), detect_boxes(gray)
        ):
            frame = (scene + NOISE_STD * random.randn(*scene.shape) * (scene > 0)).clip(0, 0xFFFF).astype(np.uint16)
            expected = detect_boxes(BitDepthConverter((BLACK_LEVEL, WHITE_LEVEL)).convert_to_8_bits(frame, True))
            actual = detect_boxes(BitDepthConverter(None).convert_to_8_bits(frame, True))
            match_count = (compute_pairwise_iou(expected, actual) >= MIN_IOU).any(1).sum()
            counts[name] = np.add(counts.get(name, 0), (len(expected), match_count))
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    with Detector(arguments.model) as model:
        for variant, (total, matched) in count_detections(model, sorted(arguments.directory.iterdir())).items():
            print(f"{variant}: {matched} of {total}, {matched / max(total, 1):.0%}")
