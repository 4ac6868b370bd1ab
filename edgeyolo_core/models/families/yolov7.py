"""YOLOv7 (Wang et al. 2022, arXiv 2207.02696): tiny, the base model, x and E6E."""

from __future__ import annotations

from edgeyolo_core.models.backbones.elan import ElanBackboneSpec
from edgeyolo_core.models.families.yolov4 import ANCHORS
from edgeyolo_core.models.heads.anchor_based import AnchorBasedSpec
from edgeyolo_core.models.layers.stages import ElanSpec
from edgeyolo_core.models.necks.elan import ElanNeckSpec
from edgeyolo_core.models.network import NetworkSpec
from edgeyolo_core.models.variant import TrainingMethod

_TRAINING_METHOD = TrainingMethod(assigner="anchor_cost", loss="per_level")
_TINY_ANCHORS = (((10, 13), (16, 30), (33, 23)), ((30, 61), (62, 45), (59, 119)), ((116, 90), (156, 198), (373, 326)))
_E6E_ANCHORS = (
    ((19, 27), (44, 40), (38, 94)),
    ((96, 68), (86, 152), (180, 137)),
    ((140, 301), (303, 264), (238, 542)),
    ((436, 615), (739, 380), (925, 792)),
)


def _create_head_spec(anchors: tuple[tuple[tuple[int, int], ...], ...]) -> AnchorBasedSpec:
    return AnchorBasedSpec(anchors, xy_scales=(2.0,) * len(anchors), has_bounded_size=True, has_implicit=True)


def _create_tiny_spec() -> NetworkSpec:
    elans = tuple(ElanSpec(channels, channels, 2 * channels, "CC") for channels in (32, 64, 128, 256))
    return NetworkSpec(
        ElanBackboneSpec(((32, 2), (64, 2)), elans, None, "C", "leaky_relu"),
        ElanNeckSpec(
            elans[:3], (128, 256, 512), is_light=True, block_type="C", activation="leaky_relu", output_block_type="C"
        ),
        _create_head_spec(_TINY_ANCHORS),
        _TRAINING_METHOD,
    )


def _create_scaled_spec(depth_multiplier: float, width_multiplier: float) -> NetworkSpec:
    """Apply compound scaling: a deeper ELAN concatenates more channels, so its transition is widened to match."""
    block_types = "C" * round(4 * depth_multiplier)
    is_base_model = depth_multiplier == 1
    stem = tuple(
        (round(channels * width_multiplier), stride) for channels, stride in ((32, 1), (64, 2), (64, 1), (128, 2))
    )
    backbone_elans = tuple(
        ElanSpec(channels, channels, round(out_channels * width_multiplier), block_types, "second")
        for channels, out_channels in ((64, 256), (128, 512), (256, 1024), (256, 1024))
    )
    neck_channels = (128, 256, 512)
    if is_base_model:
        neck_elans = tuple(ElanSpec(channels, channels // 2, channels, block_types) for channels in neck_channels)
    else:
        neck_elans = tuple(
            ElanSpec(channels, channels, round(channels * width_multiplier), block_types, "second")
            for channels in neck_channels
        )
    downsample_channels = tuple(elan.out_channels // 2 for elan in backbone_elans[:-1])
    out_channels = tuple(2 * elan.out_channels for elan in neck_elans)
    return NetworkSpec(
        ElanBackboneSpec(stem, backbone_elans, downsample_channels, "C"),
        ElanNeckSpec(neck_elans, out_channels, block_type="C", output_block_type="N" if is_base_model else "C"),
        _create_head_spec(ANCHORS),
        _TRAINING_METHOD,
    )


def _create_e6e_spec() -> NetworkSpec:
    backbone_elans = tuple(
        ElanSpec(channels, channels, channels * 5 // 2, "CCCCCC", "second") for channels in (64, 128, 256, 384, 512)
    )
    neck_elans = tuple(
        ElanSpec(channels, channels // 2, channels * 5 // 4, "CCCCCC") for channels in (128, 256, 384, 512)
    )
    downsample_channels = tuple(elan.out_channels // 2 for elan in backbone_elans)
    out_channels = tuple(2 * elan.out_channels for elan in neck_elans)
    return NetworkSpec(
        ElanBackboneSpec(((80, 1),), backbone_elans, downsample_channels, "C", is_extended=True),
        ElanNeckSpec(neck_elans, out_channels, block_type="C", output_block_type="C", is_extended=True),
        _create_head_spec(_E6E_ANCHORS),
        _TRAINING_METHOD,
        strides=(8, 16, 32, 64),
    )


NETWORKS = {
    "yolov7_tiny": _create_tiny_spec(),
    "yolov7": _create_scaled_spec(1, 1),
    "yolov7_x": _create_scaled_spec(1.5, 1.25),
    "yolov7_e6e": _create_e6e_spec(),
}
