"""Video clips with ground truth, made from VisDrone's images: a moving camera, sensor noise, and objects that enter."""

from dataclasses import dataclass

import cv2
import numpy as np

from edgeyolo_core.datasets.image_cache import read_split_image

# The camera sees this fraction of the image's width and height, and pans across the rest.
VIEW_FRACTION = 0.85
NOISE_STD = 3
JPEG_QUALITY = 85
# The range of the long side of an object that enters, in pixels.
NEW_OBJECT_SIDES = (40, 70)
# Pixels of its original surroundings, which are blended into the frame. A hard edge would hide it from a detector.
SPRITE_MARGIN = 16
NEW_OBJECT_SPEED = 6
FADE_FRAME_COUNT = 10
ENTRY_TYPES = ("drive", "appear", "fade")


@dataclass
class Clip:
    """Frames, and for each the (n, 4) boxes of the image's own objects followed by the `new_object_count` new ones."""

    frames: list
    boxes: list
    class_ids: np.ndarray
    new_object_count: int


def compute_coverage(xyxy, size_wh):
    """Return the fraction of an image of `size_wh` that the convex hull of the non-empty boxes in `xyxy` covers."""
    corners = xyxy[(xyxy[:, 2:] > xyxy[:, :2]).all(1)][:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 2).astype(np.float32)
    return cv2.contourArea(cv2.convexHull(corners)) / np.prod(size_wh) if len(corners) else 0.0


def get_objects(split, index):
    """Return the boxes and class IDs of the image at `index`, without its ignored regions."""
    rows = split.get_box_slice(index)
    return split.xyxy[rows][~split.ignored[rows]], split.class_id[rows][~split.ignored[rows]]


def create_clip(split, index, frame_wh, frame_count, entry_types):
    """Return a clip of the image at `index`, with one new object for each of the `ENTRY_TYPES` in `entry_types`."""
    random = np.random.default_rng(index)
    image = read_split_image(split, index)
    xyxy, class_ids = get_objects(split, index)
    transforms = create_camera_transforms(split.get_size_wh(index), frame_wh, frame_count, random)
    sprites, new_class_ids = zip(*(select_sprite(split, random) for _ in entry_types))
    start_indices = random.integers(2, frame_count // 3, len(sprites))
    anchors = random.uniform(0.2, 0.8, (len(sprites), 2)) * split.get_size_wh(index)
    noise = random.normal(0, NOISE_STD, (frame_wh[1] + 64, frame_wh[0] + 64, 3)).round().astype(np.int8)
    frames, boxes = [], []
    for frame_index, transform in enumerate(transforms):
        frame = cv2.warpAffine(image, transform, frame_wh, borderMode=cv2.BORDER_REFLECT)
        frame_boxes = list(transform_points(xyxy.reshape(-1, 2), transform).reshape(-1, 4))
        positions = transform_points(anchors, transform)
        for entry_type, sprite, (x, y), age in zip(entry_types, sprites, positions, frame_index - start_indices):
            left = age * NEW_OBJECT_SPEED - sprite.shape[1] + SPRITE_MARGIN if entry_type == "drive" else x
            opacity = {"drive": 1, "appear": age + 1, "fade": age / FADE_FRAME_COUNT}[entry_type]
            frame_boxes.append(paste_sprite(frame, sprite, (left, y), np.clip(opacity, 0, 1)))
        x, y = random.integers(0, 64, 2)
        frame = cv2.add(frame, noise[y : y + frame_wh[1], x : x + frame_wh[0]], dtype=cv2.CV_8U)
        frames.append(cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1], 1))
        boxes.append(np.clip(frame_boxes, 0, frame_wh * 2))
    return Clip(frames, boxes, np.concatenate([class_ids, new_class_ids]), len(sprites))


def create_camera_transforms(image_wh, frame_wh, frame_count, random):
    """Return the affine transform of each frame: a straight pan in a random direction, with roll and vibration."""
    scale = max(np.divide(frame_wh, image_wh)) / VIEW_FRACTION
    angle = random.uniform(0, 2 * np.pi)
    pan = np.array([np.cos(angle), np.sin(angle)]) * frame_wh * (1 / VIEW_FRACTION - 1) * 0.8
    transforms = []
    for progress in np.linspace(-0.5, 0.5, frame_count):
        transform = cv2.getRotationMatrix2D(tuple(np.divide(image_wh, 2)), 2 * progress, scale)
        transform[:, 2] += np.subtract(frame_wh, image_wh) / 2 + progress * pan + random.normal(0, 2, 2)
        transforms.append(transform)
    return transforms


def select_sprite(split, random):
    """Return the pixels and the class of a random labelled object whose size is within `NEW_OBJECT_SIDES`."""
    sides = (split.xyxy[:, 2:] - split.xyxy[:, :2]).max(1)
    row = random.choice(np.flatnonzero(~split.ignored & (sides >= NEW_OBJECT_SIDES[0]) & (sides < NEW_OBJECT_SIDES[1])))
    left, top, right, bottom = split.xyxy[row].astype(int)
    image = cv2.copyMakeBorder(
        read_split_image(split, split.box_image_indices[row]), *[SPRITE_MARGIN] * 4, cv2.BORDER_REPLICATE
    )
    return image[top : bottom + 2 * SPRITE_MARGIN, left : right + 2 * SPRITE_MARGIN], split.class_id[row]


def transform_points(points_xy, transform):
    return points_xy @ transform[:, :2].T + transform[:, 2]


def paste_sprite(frame, sprite, position_xy, opacity):
    """Blend `sprite` into `frame`, and return its object's box, which is empty while `opacity` is 0."""
    if not opacity:
        return np.zeros(4)
    height, width, _ = sprite.shape
    edge_distances = [np.minimum(np.arange(side), np.arange(side)[::-1]) for side in (height, width)]
    alpha = opacity * np.minimum(np.minimum.outer(*edge_distances) / SPRITE_MARGIN, 1)[..., None]
    left, top = np.round(position_xy).astype(int)
    box = np.array([left, top, left + width, top + height])
    x1, y1, x2, y2 = np.clip(box, 0, frame.shape[1::-1] * 2)
    if x2 > x1 and y2 > y1:
        visible = np.s_[y1 - top : y2 - top, x1 - left : x2 - left]
        frame[y1:y2, x1:x2] = frame[y1:y2, x1:x2] * (1 - alpha[visible]) + sprite[visible] * alpha[visible]
    return box + SPRITE_MARGIN * np.array([1, 1, -1, -1])
