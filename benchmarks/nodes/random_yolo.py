"""Imports Ultralytics offline, and creates its networks with random weights.

Importing Ultralytics patches OpenCV and torch, so it must run in a separate process.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

_CLASS_COUNT = 80


def import_yolo() -> Any:
    """Return Ultralytics' YOLO class, configured offline and with its settings in the working directory."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=os.getcwd(), YOLO_VERBOSE="false")
    # A traceback would quote its source, which this project does not read.
    sys.tracebacklimit = 0
    from ultralytics import YOLO, settings

    settings.update({"sync": False})
    return YOLO


def create_random_yolo(config_name: str, images: np.ndarray) -> Any:
    """Create the model `config_name` with random weights for which the output varies between cells.

    With Ultralytics' initialization, activations vanish and every cell gets the same box and score. `images` (NHWC)
    provide the batch norm statistics, so very different inputs saturate the scores.
    """
    import torch

    yolo_class = import_yolo()
    torch.manual_seed(0)
    model = yolo_class(config_name)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.2, 0.5)
            torch.nn.init.normal_(layer.bias, 0, 0.3)
        elif isinstance(layer, torch.nn.Conv2d) and layer.bias is not None and layer.out_channels == _CLASS_COUNT:
            torch.nn.init.normal_(layer.weight, 0, 0.3)
            torch.nn.init.constant_(layer.bias, -4)
    batch = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        model.model.train()(torch.cat([batch, batch.flip(1), torch.rand_like(batch)]))
    model.model.eval()
    return model
