"""A cheap appearance descriptor: color histograms of the horizontal stripes of a box."""

from __future__ import annotations

import cv2
import numpy as np

from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.structures.boxes import compute_box_sizes

# The network's input is usually larger, so this size causes no further decoding.
_MIN_IMAGE_SIDE_PX = 320
# The sample positions, as fractions of the box. Its borders are mostly background.
_SAMPLE_X = np.linspace(0.2, 0.8, 8, dtype=np.float32)
_SAMPLE_Y = np.linspace(0.08, 0.92, 24, dtype=np.float32)
_STRIPE_COUNT = 4
# Luma bins are narrower for dark colors. Each chroma channel is negative, neutral or positive.
_LUMA_BINS = np.digitize(np.arange(256), [8, 29, 64, 114, 178])
_CHROMA_BINS = np.digitize(np.arange(256), [122, 134])
_BIN_TABLE = np.dstack([9 * _LUMA_BINS, 3 * _CHROMA_BINS, _CHROMA_BINS]).astype(np.uint8)
_BIN_COUNT = 6 * 3 * 3

DESCRIPTOR_LENGTH = _STRIPE_COUNT * _BIN_COUNT


def compute_descriptors(image: LazyImage, xyxy: np.ndarray) -> np.ndarray:
    """Return a histogram for each of the boxes `xyxy`, in pixels of `image`. It sums to 1."""
    if not len(xyxy):
        return np.zeros((0, DESCRIPTOR_LENGTH), np.float32)
    scale = _MIN_IMAGE_SIDE_PX / max(image.size_wh)
    pixels = image.decode_at_least((max(1, round(image.size_wh[0] * scale)), max(1, round(image.size_wh[1] * scale))))
    height, width = pixels.shape[:2]
    xyxy = xyxy * np.tile(np.divide((width, height), image.size_wh), 2)
    sizes = compute_box_sizes(xyxy)
    columns = np.clip(xyxy[:, :1] + sizes[:, :1] * _SAMPLE_X, 0, width - 1).astype(np.intp)
    rows = np.clip(xyxy[:, 1:2] + sizes[:, 1:] * _SAMPLE_Y, 0, height - 1).astype(np.intp)
    samples = pixels[rows[:, :, None], columns[:, None]].reshape(len(xyxy) * _STRIPE_COUNT, -1, 3)
    channel_bins = cv2.LUT(cv2.cvtColor(samples, cv2.COLOR_BGR2YCrCb), _BIN_TABLE)
    bins = channel_bins[..., 0] + channel_bins[..., 1] + channel_bins[..., 2]
    offsets = _BIN_COUNT * np.arange(len(samples))[:, None]
    counts = np.bincount((bins + offsets).ravel(), minlength=len(xyxy) * DESCRIPTOR_LENGTH)
    return counts.reshape(len(xyxy), -1).astype(np.float32) / (len(_SAMPLE_X) * len(_SAMPLE_Y))


def compute_descriptor_distances(descriptors_a: np.ndarray, descriptors_b: np.ndarray) -> np.ndarray:
    """Return the Hellinger distance, from 0 to 1, of each pair of rows."""
    return np.sqrt(np.maximum(1 - np.sqrt(descriptors_a * descriptors_b).sum(1), 0))
