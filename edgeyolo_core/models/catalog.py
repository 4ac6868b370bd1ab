"""The trainable networks and their sizes, available without torch. test_sizes.py checks them against the networks."""

from __future__ import annotations

from typing import NamedTuple


class CatalogEntry(NamedTuple):
    """The default input size, cost and published accuracy of a network."""

    input_side: int
    """The default input width and height, in pixels."""
    parameter_count: int
    """The parameters of the fused network with 80 classes."""
    gflops: float
    """The convolution GFLOPs of that network at `input_side`."""
    published_ap: str = ""
    """The COCO mAP that its authors report for their weights at `input_side`."""


CATALOG = {
    "edgeyolo_nano": CatalogEntry(416, 1_757_423, 2.0),
    "edgeyolo_nano_slim": CatalogEntry(416, 1_422_719, 1.7),
    "edgeyolo_tiny_lrelu": CatalogEntry(640, 7_023_935, 18.5, "37.8"),
    "edgeyolo_tiny": CatalogEntry(640, 5_493_879, 24.6, "41.4"),
    "edgeyolo_tiny_slim": CatalogEntry(640, 4_187_587, 22.9),
    "edgeyolo_s": CatalogEntry(640, 9_314_415, 41.1, "44.1"),
    "edgeyolo_m": CatalogEntry(640, 17_824_671, 64.5, "47.5"),
    "edgeyolo": CatalogEntry(640, 40_513_151, 124.7, "50.6"),
    "yolox_nano": CatalogEntry(416, 904_463, 1.0, "25.8"),
    "yolox_tiny": CatalogEntry(416, 5_047_191, 6.4, "32.8"),
    "yolox_s": CatalogEntry(640, 8_956_703, 26.7, "40.5"),
    "yolov7_tiny": CatalogEntry(640, 6_219_709, 13.7, "38.7 (with SiLU)"),
    "yolov7": CatalogEntry(640, 36_905_341, 104.5, "51.4 (test-dev)"),
    "yolov7_x": CatalogEntry(640, 71_311_741, 189.7, "53.1 (test-dev)"),
    "yolov7_e6e": CatalogEntry(1280, 151_687_420, 842.2, "56.8 (test-dev)"),
    "ppyoloe_s": CatalogEntry(640, 7_918_060, 17.3, "43.0"),
    "ppyoloe_m": CatalogEntry(640, 23_413_500, 49.8, "49.0"),
    "ppyoloe_l": CatalogEntry(640, 52_178_012, 109.9, "51.4"),
    "ppyoloe_x": CatalogEntry(640, 98_395_084, 206.3, "52.3"),
    "yolov4_tiny": CatalogEntry(416, 6_053_502, 6.9, "40.2 (AP50)"),
    "yolov4": CatalogEntry(608, 64_329_949, 128.4, "43.5 (test-dev)"),
}


def format_network_name(name: str) -> str:
    """Return the command-line spelling of the `CATALOG` key `name`, with hyphens instead of underscores.

    The plain YOLOX names select pretrained models, so these networks have a suffix.
    """
    return name.replace("_", "-") + ("-scratch" if name.startswith("yolox") else "")
