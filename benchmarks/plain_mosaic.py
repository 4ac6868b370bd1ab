"""A straightforward implementation of Enhanced Mosaic & Mixup, as a baseline: full-size canvases and float blending."""

import cv2
import numpy as np


def render_plain_sample(images, first_index, recipe, random):
    """Return the pixels and boxes of one sample, which blends two mosaics and one more image."""
    image_count = len(images.split)
    layers = [
        _render_mosaic(images, [first_index, *random.integers(image_count, size=3)], recipe, random),
        _render_mosaic(images, random.integers(image_count, size=4), recipe, random),
        _render_mixup_image(images, random.integers(image_count), random),
    ]
    weights = random.dirichlet([8] * len(layers)).astype(np.float32)
    blend = sum(weight * pixels.astype(np.float32) for weight, (pixels, _) in zip(weights, layers)).astype(np.uint8)
    boxes = np.concatenate([boxes for _, boxes in layers])

    gains = 1 + random.uniform(-1, 1, 3) * (recipe.hue, recipe.saturation, recipe.brightness)
    levels = np.arange(256)[:, None] * gains
    levels[:, 0] %= 180
    lookup_table = levels.clip(0, 255).astype(np.uint8)[None]
    blend = cv2.cvtColor(cv2.LUT(cv2.cvtColor(blend, cv2.COLOR_BGR2HSV), lookup_table), cv2.COLOR_HSV2BGR)
    if random.random() < recipe.flip:
        blend = cv2.flip(blend, 1)
        boxes[:, [0, 2]] = blend.shape[1] - boxes[:, [2, 0]]
    return blend, boxes[(boxes[:, 2:] - boxes[:, :2] > 1).all(1)]


def _load_image_and_boxes(images, index):
    pixels = images[index]
    split = images.split
    scale = pixels.shape[1] / split.get_size_wh(index)[0]
    return pixels, split.xyxy[split.get_box_slice(index)] * scale


def _render_mosaic(images, indices, recipe, random):
    width, height = images.size_wh
    canvas = np.full((2 * height, 2 * width, 3), 114, np.uint8)
    center = (random.uniform(0.5, 1.5, 2) * (width, height)).astype(int)
    tile_boxes = []
    for index, quadrant_offset in zip(indices, ((1, 1), (0, 1), (1, 0), (0, 0))):
        pixels, boxes = _load_image_and_boxes(images, index)
        x, y = center - np.multiply(pixels.shape[1::-1], quadrant_offset)
        target = canvas[max(y, 0) : y + pixels.shape[0], max(x, 0) : x + pixels.shape[1]]
        target[:] = pixels[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
        tile_boxes.append(np.add(boxes, (x, y, x, y)))

    scale = random.uniform(recipe.scale_min, recipe.scale_max)
    angle = random.uniform(-recipe.rotate, recipe.rotate)
    shear_x, shear_y = np.tan(np.radians(random.uniform(-recipe.shear, recipe.shear, 2)))
    matrix = np.array([[1, shear_x], [shear_y, 1]]) @ cv2.getRotationMatrix2D((0, 0), angle, scale)
    matrix[:, 2] = random.uniform(-recipe.translate, recipe.translate, 2) * (width, height)
    vertices = np.concatenate(tile_boxes)[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    vertices = vertices @ matrix[:, :2].T + matrix[:, 2]
    boxes = np.hstack([vertices.min(1), vertices.max(1)]).clip(0, (width, height) * 2)
    return cv2.warpAffine(canvas, matrix, (width, height), borderValue=(114,) * 3), boxes


def _render_mixup_image(images, index, random):
    width, height = images.size_wh
    pixels, boxes = _load_image_and_boxes(images, index)
    canvas = np.full((height, width, 3), 114, np.uint8)
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
    scale = random.uniform(0.5, 1.5)
    scaled = cv2.resize(canvas, None, fx=scale, fy=scale)
    padded = np.zeros((max(height, scaled.shape[0]), max(width, scaled.shape[1]), 3), np.uint8)
    padded[: scaled.shape[0], : scaled.shape[1]] = scaled
    x = random.integers(padded.shape[1] - width + 1)
    y = random.integers(padded.shape[0] - height + 1)
    return padded[y : y + height, x : x + width], (boxes * scale - (x, y, x, y)).clip(0, (width, height) * 2)
