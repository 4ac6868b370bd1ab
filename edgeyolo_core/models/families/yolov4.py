"""YOLOv4 (Bochkovskiy et al. 2020, arXiv 2004.10934) and YOLOv4-tiny."""

from __future__ import annotations

from edgeyolo_core.models.backbones.darknet import CspDarknetSpec, TinyDarknetSpec
from edgeyolo_core.models.heads.anchor_based import AnchorBasedSpec
from edgeyolo_core.models.necks.darknet import DarknetNeckSpec
from edgeyolo_core.models.network import NetworkSpec
from edgeyolo_core.models.variant import TrainingMethod

_TRAINING_METHOD = TrainingMethod(assigner="anchor_shape", loss="per_image")
ANCHORS = (((12, 16), (19, 36), (40, 28)), ((36, 75), (76, 55), (72, 146)), ((142, 110), (192, 243), (459, 401)))

NETWORKS = {
    "yolov4_tiny": NetworkSpec(
        TinyDarknetSpec((64, 128, 256)),
        DarknetNeckSpec((256, 512), tiny=True),
        AnchorBasedSpec((((23, 27), (37, 58), (81, 82)), ((81, 82), (135, 169), (344, 319))), xy_scales=(1.05, 1.05)),
        _TRAINING_METHOD,
        strides=(16, 32),
        nms_kind="diou",
    ),
    "yolov4": NetworkSpec(
        CspDarknetSpec(32, ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4))),
        DarknetNeckSpec((256, 512, 1024)),
        AnchorBasedSpec(ANCHORS, xy_scales=(1.2, 1.1, 1.05)),
        _TRAINING_METHOD,
        nms_kind="diou",
    ),
}
