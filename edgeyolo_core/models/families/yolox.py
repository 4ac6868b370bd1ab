"""YOLOX-Nano, -Tiny and -S (Ge et al. 2021, arXiv 2107.08430)."""

from __future__ import annotations

from edgeyolo_core.models.backbones.yolox import YoloxBackboneSpec
from edgeyolo_core.models.heads.yolox import YoloxHeadSpec
from edgeyolo_core.models.necks.yolox import YoloxNeckSpec
from edgeyolo_core.models.network import NetworkSpec
from edgeyolo_core.models.variant import TrainingMethod


def _create_spec(stem_channels: int, is_separable: bool = False) -> NetworkSpec:
    return NetworkSpec(
        YoloxBackboneSpec(stem_channels, is_separable),
        YoloxNeckSpec((4 * stem_channels, 8 * stem_channels, 16 * stem_channels), is_separable),
        YoloxHeadSpec(is_separable),
        TrainingMethod(assigner="simota", loss="per_cell"),
    )


NETWORKS = {
    "yolox_nano": _create_spec(16, is_separable=True),
    "yolox_tiny": _create_spec(24),
    "yolox_s": _create_spec(32),
}
