"""PP-YOLOE (Xu et al. 2022, arXiv 2203.16250): s, m, l and x."""

from __future__ import annotations

from edgeyolo_core.models.backbones.rep_resnet import RepResNetSpec
from edgeyolo_core.models.heads.task_aligned import TaskAlignedSpec
from edgeyolo_core.models.necks.rep_pan import RepPanSpec
from edgeyolo_core.models.network import NetworkSpec
from edgeyolo_core.models.variant import TrainingMethod


def _create_scaled_spec(depth_multiplier: float, width_multiplier: float) -> NetworkSpec:
    """Scale the block counts of PP-YOLOE-l by `depth_multiplier`, and its channel counts by `width_multiplier`."""
    stages = tuple(
        (round(channels * width_multiplier), round(block_count * depth_multiplier))
        for channels, block_count in ((128, 3), (256, 6), (512, 6), (1024, 3))
    )
    neck_channels = tuple(round(channels * width_multiplier) for channels in (192, 384, 768))
    return NetworkSpec(
        RepResNetSpec(round(64 * width_multiplier), stages),
        RepPanSpec(neck_channels, round(3 * depth_multiplier)),
        TaskAlignedSpec(),
        TrainingMethod(assigner="task_aligned", loss="per_quality"),
    )


NETWORKS = {
    "ppyoloe_s": _create_scaled_spec(0.33, 0.5),
    "ppyoloe_m": _create_scaled_spec(0.67, 0.75),
    "ppyoloe_l": _create_scaled_spec(1, 1),
    "ppyoloe_x": _create_scaled_spec(1.33, 1.25),
}
