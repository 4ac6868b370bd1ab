"""The packaged layout and weightless ONNX graphs of each official network.

scripts/generate_official_archives.py writes the archives.
"""

from __future__ import annotations

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# The index of the last layer in the official checkpoints of each network.
HEAD_LAYER_INDICES = {
    "edgeyolo_tiny_lrelu": 77,
    "edgeyolo_tiny": 113,
    "edgeyolo_s": 113,
    "edgeyolo_m": 113,
    "edgeyolo": 105,
}

LAYOUT_MEMBER = "layout.json"
# The graph that maps the unfused network's state dict to the fused network's.
FUSION_MEMBER = "fusion.onnx"
# The network graphs. Their inputs are the pixels, followed by the tensors of the state dict.
FUSED_MEMBER = "fused.onnx"
UNFUSED_MEMBER = "unfused.onnx"


class TensorLayout(NamedTuple):
    """The names and shape of one tensor of an official network, for any class count."""

    official_name: str
    """The official key without its `model.<layer index>.` prefix."""
    key: str
    """The key in our network's state dict."""
    base_shape: list[int]
    class_axis: int | None
    """The axis of `base_shape` to which the class count is added."""

    def compute_shape(self, class_count: int) -> tuple[int, ...]:
        """Return the shape of the tensor in a network with `class_count` classes."""
        shape = list(self.base_shape)
        if self.class_axis is not None:
            shape[self.class_axis] += class_count
        return tuple(shape)


@dataclass(frozen=True)
class LayerLayout:
    """An official layer that has tensors. `stride` and `activation` are None unless it is one convolution block."""

    stride: int | None
    activation: str | None
    tensors: list[TensorLayout]


def get_archive_path(network_name: str) -> Path:
    """Return the path of the packaged archive for `network_name`."""
    return Path(__file__).parents[2] / "weights" / f"{network_name}.graphs.zip"


def read_member(network_name: str, member: str) -> bytes:
    """Return the content of `member` in the archive for `network_name`."""
    with zipfile.ZipFile(get_archive_path(network_name)) as archive:
        return archive.read(member)


def read_layout(network_name: str) -> list[LayerLayout]:
    """Return the layers of `network_name` that have tensors, in the official order."""
    return [
        LayerLayout(layer["stride"], layer["activation"], [TensorLayout(*tensor) for tensor in layer["tensors"]])
        for layer in json.loads(read_member(network_name, LAYOUT_MEMBER))
    ]
