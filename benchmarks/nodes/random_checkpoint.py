"""Writes an untrained official checkpoint, with the inference cost of a trained one: random_checkpoint.py NAME PATH."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import torch

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.imaging.image_reader import read_image_file
from edgeyolo_core.imaging.letterbox import apply_letterbox
from edgeyolo_core.model_file.class_names import COCO_CLASSES
from edgeyolo_core.models.checkpoints.official_archive import HEAD_LAYER_INDICES
from edgeyolo_core.models.checkpoints.official_keys import iterate_official_layers, map_official_keys
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network


def write_random_checkpoint(path: Path, image: np.ndarray, network_name: str = "edgeyolo_tiny") -> None:
    torch.manual_seed(0)
    network = Network(NETWORKS[network_name], len(COCO_CLASSES))
    # Batch norm statistics from `image` and a positive bias keep activations from overflowing or becoming denormal,
    # which would be slow.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.constant_(module.weight, 0.3)
            torch.nn.init.constant_(module.bias, 0.5)
        elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
            # The head's prior would put all scores too close to zero for a threshold to separate them.
            torch.nn.init.zeros_(module.bias)
    canvas = np.empty((640, 640, 3), np.uint8)
    apply_letterbox(image, canvas)
    with torch.no_grad():
        network(torch.from_numpy(canvas).permute(2, 0, 1)[None].float().contiguous())

    # The loader checks only the order of the layer indices, and the index of the head.
    layer_indices = [*range(len(list(iterate_official_layers(network))) - 1), HEAD_LAYER_INDICES[network_name]]
    tensors = network.state_dict()
    key_map = map_official_keys(network, layer_indices)
    official_tensors = {official_key: tensors[key] for official_key, key in key_map.items()}
    torch.save({"model": official_tensors, "class_names": list(COCO_CLASSES)}, path)


if __name__ == "__main__":
    write_random_checkpoint(Path(sys.argv[2]), read_image_file(SAMPLE_IMAGE_PATH), sys.argv[1])
