"""All trainable networks, by the name that checkpoints store."""

from __future__ import annotations

from edgeyolo_core.models.families import edgeyolo, ppyoloe, yolov4, yolov7, yolox
from edgeyolo_core.models.network import NetworkSpec

NETWORKS: dict[str, NetworkSpec] = {
    **edgeyolo.NETWORKS,
    **ppyoloe.NETWORKS,
    **yolov4.NETWORKS,
    **yolov7.NETWORKS,
    **yolox.NETWORKS,
}
