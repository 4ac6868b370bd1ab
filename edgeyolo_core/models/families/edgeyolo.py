"""The five official EdgeYOLO networks (Liu et al. 2023, arXiv 2302.07483), edgeyolo_nano, and two slim variants."""

from __future__ import annotations

from edgeyolo_core.models.backbones.elan import ElanBackboneSpec
from edgeyolo_core.models.backbones.mobilenet import CONV_SMALL
from edgeyolo_core.models.heads.decoupled import DecoupledSpec
from edgeyolo_core.models.layers.stages import ElanSpec
from edgeyolo_core.models.necks.elan import ElanNeckSpec
from edgeyolo_core.models.network import NetworkSpec
from edgeyolo_core.models.variant import TrainingMethod

_TRAINING_METHOD = TrainingMethod(assigner="simota", loss="per_cell")


def _create_scaled_spec(
    stem: tuple[int, int, int, int],
    backbone: tuple[tuple[int, int], ...],
    downsample: tuple[int, int, int],
    neck: tuple[tuple[int, int], ...],
    outputs: tuple[int, int, int],
    block_types: tuple[str, str, str],
) -> NetworkSpec:
    """Describe one of the four official networks that have the same topology.

    Args:
        stem: The output channels of each stem block.
        backbone: The hidden and output channels of each backbone ELAN.
        downsample: The branch channels of each `Downsample` in the backbone.
        neck: The hidden and output channels of each neck ELAN.
        outputs: The channels of each feature map for the head.
        block_types: The 3x3 block types of the first backbone ELAN, of all other ELANs, and of the last backbone ELAN.
    """
    first_types, default_types, last_types = block_types
    is_reparameterized = "R" in first_types
    block_type = "R" if is_reparameterized else "C"
    aggregation = "sums" if is_reparameterized else "second"
    backbone_types = (first_types, default_types, default_types, last_types)
    backbone_elans = tuple(
        ElanSpec(hidden_channels, hidden_channels, out_channels, types, aggregation)
        for (hidden_channels, out_channels), types in zip(backbone, backbone_types)
    )
    neck_elans = tuple(
        ElanSpec(out_channels, hidden_channels, out_channels, default_types) for hidden_channels, out_channels in neck
    )
    return NetworkSpec(
        ElanBackboneSpec(tuple(zip(stem, (1, 2, 1, 2))), backbone_elans, downsample, block_type),
        ElanNeckSpec(neck_elans, outputs, block_type=block_type),
        DecoupledSpec(block_type),
        _TRAINING_METHOD,
    )


def _create_tiny_elans(hidden_channels: tuple[int, ...], block_types: str) -> tuple[ElanSpec, ...]:
    """Describe one ELAN for each of `hidden_channels`, with twice as many output channels."""
    return tuple(ElanSpec(channels, channels, 2 * channels, block_types) for channels in hidden_channels)


NETWORKS = {
    "edgeyolo_nano": NetworkSpec(
        CONV_SMALL,
        ElanNeckSpec(
            _create_tiny_elans((16, 32, 48), "CC"), (48, 64, 96), is_light=True, block_type="C", activation="relu"
        ),
        DecoupledSpec("C", "relu"),
        _TRAINING_METHOD,
    ),
    "edgeyolo_tiny_lrelu": NetworkSpec(
        ElanBackboneSpec(
            ((32, 2), (64, 2)), _create_tiny_elans((32, 64, 128, 256), "RR"), None, activation="leaky_relu"
        ),
        ElanNeckSpec(_create_tiny_elans((32, 64, 128), "RR"), (128, 256, 512), is_light=True, activation="leaky_relu"),
        DecoupledSpec(),
        _TRAINING_METHOD,
    ),
    "edgeyolo_tiny": _create_scaled_spec(
        stem=(24, 48, 48, 64),
        backbone=((32, 96), (64, 184), (120, 360), (120, 360)),
        downsample=(64, 120, 240),
        neck=((24, 48), (48, 96), (96, 184)),
        outputs=(96, 184, 360),
        block_types=("RRRR", "DRDR", "DRDC"),
    ),
    "edgeyolo_s": _create_scaled_spec(
        stem=(32, 64, 64, 80),
        backbone=((40, 120), (80, 240), (160, 480), (160, 480)),
        downsample=(80, 160, 320),
        neck=((32, 64), (64, 120), (120, 240)),
        outputs=(120, 240, 480),
        block_types=("RRRR", "DRDR", "DRDC"),
    ),
    "edgeyolo_m": _create_scaled_spec(
        stem=(32, 64, 64, 96),
        backbone=((48, 160), (96, 320), (192, 640), (192, 640)),
        downsample=(96, 192, 384),
        neck=((40, 80), (80, 160), (160, 320)),
        outputs=(160, 320, 640),
        block_types=("RRRR", "RRRR", "RRRC"),
    ),
    "edgeyolo": _create_scaled_spec(
        stem=(32, 64, 64, 128),
        backbone=((64, 256), (128, 512), (256, 1024), (256, 1024)),
        downsample=(128, 256, 512),
        neck=((64, 128), (128, 256), (256, 512)),
        outputs=(256, 512, 1024),
        block_types=("CCCC", "CCCC", "CCCC"),
    ),
}
NETWORKS.update({f"{name}_slim": NETWORKS[name].with_slim_neck() for name in ("edgeyolo_nano", "edgeyolo_tiny")})
