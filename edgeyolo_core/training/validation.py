"""Inference with a torch network on a split, with the same preprocessing and postprocessing as its model file."""

from __future__ import annotations

import copy
from itertools import groupby
from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from edgeyolo_core.common.detector_settings import PostprocessSettings
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.imaging.letterbox import Letterbox, apply_letterbox, compute_adaptive_input_wh
from edgeyolo_core.inference.nms import select_detections
from edgeyolo_core.inference.tile_merging import merge_tile_detections
from edgeyolo_core.inference.tile_runner import letterbox_tile
from edgeyolo_core.inference.tiling import TileLayout
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.models.network import Network
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.training.device import convert_to_network_input
from edgeyolo_core.training.tile_size import compute_tile_layouts

_BATCH_SIZE = 4


@torch.no_grad()
def detect_objects(
    network: Network, info: ModelInfo, split: Split, image_indices: Sequence[int], settings: PostprocessSettings
) -> dict[int, Detections]:
    """Run a fused copy of `network` on the `image_indices` of `split`, and return the detections by image index.

    `info` determines the input size and the tiles, and `settings` the post-processing.
    """

    def compute_input_wh(image_index: int) -> tuple[int, int]:
        return compute_adaptive_input_wh(split.get_size_wh(image_index), info.default_wh, info.stride)

    fused_network = copy.deepcopy(network).fuse()
    settings = settings.resolve_nms_kind(info.nms_kind)
    layouts = compute_tile_layouts(split, info.default_wh, info.tile, info.stride)
    detections = {}
    for (width, height), group in groupby(sorted(image_indices, key=compute_input_wh), compute_input_wh):
        group_indices = list(group)
        for start in range(0, len(group_indices), _BATCH_SIZE):
            batch_indices = group_indices[start : start + _BATCH_SIZE]
            images = [read_split_image(split, index) for index in batch_indices]
            pixels = np.empty((len(images), height, width, 3), np.uint8)
            letterboxes = list(map(apply_letterbox, images, pixels))
            batch_candidates = _predict_candidates(fused_network, pixels, info.candidates)
            for index, image, letterbox, candidates in zip(batch_indices, images, letterboxes, batch_candidates):
                tile_candidates, tile_letterboxes = _run_tiles(fused_network, info, image, layouts[index])
                detections[index] = (
                    merge_tile_detections(
                        [candidates, *tile_candidates], [letterbox, *tile_letterboxes], settings, info.classes
                    )
                    if tile_letterboxes
                    else select_detections(candidates, letterbox, settings, info.classes)
                )
    return detections


def convert_to_candidates(outputs: Tensor) -> Tensor:
    """Convert the `outputs` of `Network.predict` to a model file's `candidates`: xyxy, confidence and class ID."""
    class_score, class_id = outputs[..., 5:].max(2, keepdim=True)
    center = outputs[..., :2]
    half_size = outputs[..., 2:4] / 2
    confidence = outputs[..., 4:5] * class_score
    return torch.cat([center - half_size, center + half_size, confidence, class_id.to(outputs)], 2)


def _run_tiles(
    network: Network, info: ModelInfo, image: np.ndarray, layout: TileLayout | None
) -> tuple[list[np.ndarray], list[Letterbox]]:
    """Return the candidates and the transform of each tile of `layout` in `image`."""
    if not layout:
        return [], []
    candidates: list[np.ndarray] = []
    letterboxes = []
    for start in range(0, layout.tile_count, _BATCH_SIZE):
        boxes = layout.xyxy[start : start + _BATCH_SIZE].tolist()
        pixels = np.empty((len(boxes), *layout.input_wh[::-1], 3), np.uint8)
        letterboxes += [letterbox_tile(image, box, canvas, info.fit) for box, canvas in zip(boxes, pixels)]
        candidates.extend(_predict_candidates(network, pixels, info.candidates))
    return candidates, letterboxes


def _predict_candidates(network: Network, pixels: np.ndarray, max_count: int) -> np.ndarray:
    """Return the `max_count` top-scoring candidates of each image in the NHWC `pixels`."""
    device = next(network.parameters()).device
    candidates = convert_to_candidates(network.predict(convert_to_network_input(torch.from_numpy(pixels), device)))
    top_indices = candidates[..., 4:5].topk(min(max_count, candidates.shape[1]), 1).indices
    return candidates.gather(1, top_indices.expand(-1, -1, 6)).cpu().numpy()
