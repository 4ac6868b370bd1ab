"""Sequences with ground-truth identities: MOTChallenge's, with optional camera shake, and simulated flights."""

import configparser
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from edgeyolo_core.imaging.image_files import list_image_files

DEFAULT_RATE_HZ = 25
# A wider sequence is decoded at half its size, which bounds the benchmark's memory and the peers' run time.
MAX_WIDTH = 1280
# MOT16's classes that are neither a miss nor a false positive: person on a vehicle, static person, distractor and
# reflection.
DISTRACTOR_CLASSES = (2, 7, 8, 12)
MAX_SHIFT_PIXELS = 30
MAX_ROTATION_DEGREES = 2

FLIGHT_FRAME_WH = (640, 384)
FLIGHT_FRAME_COUNT = 50
FLIGHT_RATE_HZ = 10
FLIGHT_YAW_DEGREES = 20
FLIGHT_VIBRATION_PIXELS = 5
# VisDrone's car, van, truck and bus.
VISDRONE_VEHICLE_CATEGORIES = (4, 5, 6, 9)


@dataclass
class Sequence:
    """Frames at `rate_hz`. Each has a {ground-truth ID: xyxy}, and a list of the xyxy that are not scored."""

    name: str
    rate_hz: float
    classes: tuple
    images: list
    ground_truth: list
    distractors: list


def read_mot_sequence(directory):
    """Return the sequence of people in `directory`, which has img1/, gt/gt.txt and optionally seqinfo.ini."""
    directory = Path(directory)
    info = configparser.ConfigParser()
    info.read(directory / "seqinfo.ini")
    is_reduced = info.getint("Sequence", "imWidth", fallback=0) > MAX_WIDTH
    flag = cv2.IMREAD_REDUCED_COLOR_2 if is_reduced else cv2.IMREAD_COLOR
    images = [cv2.imread(str(path), flag) for path in list_image_files(directory / "img1")]
    ground_truth, distractors = [{} for _ in images], [[] for _ in images]
    for row in np.loadtxt(directory / "gt/gt.txt", delimiter=","):
        frame_index = int(row[0]) - 1
        xyxy = np.concatenate([row[2:4], row[2:4] + row[4:6]]) / (2 if is_reduced else 1)
        if row[6]:
            ground_truth[frame_index][int(row[1])] = xyxy
        # MOT15 has ten columns and no class.
        elif len(row) == 10 or row[7] in DISTRACTOR_CLASSES:
            distractors[frame_index].append(xyxy)
    rate_hz = info.getfloat("Sequence", "frameRate", fallback=DEFAULT_RATE_HZ)
    return Sequence(directory.name, rate_hz, ("person",), images, ground_truth, distractors)


def add_camera_shake(sequence, seed):
    """Return `sequence` with a random shift and rotation of each frame."""
    random = np.random.default_rng(seed)
    shaken = replace(sequence, name=f"{sequence.name}, shaken", images=[], ground_truth=[], distractors=[])
    for image, objects, distractors in zip(sequence.images, sequence.ground_truth, sequence.distractors):
        height, width = image.shape[:2]
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), random.uniform(-1, 1) * MAX_ROTATION_DEGREES, 1)
        transform[:, 2] += random.uniform(-1, 1, 2) * MAX_SHIFT_PIXELS
        shaken.images.append(cv2.warpAffine(image, transform, (width, height), borderValue=(114,) * 3))
        shaken.ground_truth.append({key: transform_box(xyxy, transform) for key, xyxy in objects.items()})
        shaken.distractors.append([transform_box(xyxy, transform) for xyxy in distractors])
    return shaken


def simulate_flight(image_path):
    """Return a flight from left to right over the vehicles of a VisDrone image, with yaw and vibration."""
    image_path = Path(image_path)
    image = cv2.imread(str(image_path))
    rows = np.loadtxt(image_path.parents[1] / f"annotations/{image_path.stem}.txt", delimiter=",", usecols=range(6))
    rows = rows[np.isin(rows[:, 5], VISDRONE_VEHICLE_CATEGORIES)]
    vehicles = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
    random = np.random.default_rng(0)
    half_frame = np.divide(FLIGHT_FRAME_WH, 2)
    flight = Sequence(f"Flight {image_path.stem[:13]}", FLIGHT_RATE_HZ, ("car", "truck", "bus"), [], [], [])
    for progress in np.linspace(0, 1, FLIGHT_FRAME_COUNT):
        center = (half_frame[0] + progress * (image.shape[1] - FLIGHT_FRAME_WH[0]), image.shape[0] / 2)
        transform = cv2.getRotationMatrix2D(center, (progress - 0.5) * FLIGHT_YAW_DEGREES, 1)
        transform[:, 2] += half_frame - center + random.normal(0, FLIGHT_VIBRATION_PIXELS, 2)
        flight.images.append(cv2.warpAffine(image, transform, FLIGHT_FRAME_WH, borderValue=(114,) * 3))
        boxes = [np.clip(transform_box(xyxy, transform), 0, FLIGHT_FRAME_WH * 2) for xyxy in vehicles]
        flight.ground_truth.append({index: xyxy for index, xyxy in enumerate(boxes) if (xyxy[2:] > xyxy[:2]).all()})
        flight.distractors.append([])
    return flight


def transform_box(xyxy, transform):
    """Apply the affine `transform` to the center of `xyxy`, and keep its size."""
    center = transform @ [*(xyxy[:2] + xyxy[2:]) / 2, 1]
    half_size = (xyxy[2:] - xyxy[:2]) / 2
    return np.concatenate([center - half_size, center + half_size])
