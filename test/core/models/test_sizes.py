import pytest

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode

from edgeyolo_core.models.catalog import CATALOG
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network

# The input side, parameter count and GFLOPs, computed from the official configurations. The YOLOv4 counts are for
# unfused networks, and the others for fused networks.
OFFICIAL_SIZES = {
    "yolov4": (608, 64_363_101, 128.4),
    "yolov4_tiny": (416, 6_056_606, 6.9),
    "yolov7_tiny": (640, 6_219_709, 13.7),
    "yolov7": (640, 36_905_341, 104.5),
    "yolov7_x": (640, 71_311_741, 189.7),
    "yolov7_e6e": (1280, 151_687_420, 842.2),
    "ppyoloe_s": (640, 7_918_060, 17.3),
    "ppyoloe_m": (640, 23_413_500, 49.8),
    "ppyoloe_l": (640, 52_178_012, 109.9),
    "ppyoloe_x": (640, 98_395_084, 206.3),
}
# The unfused parameter counts of Megvii's modules.
YOLOX_PARAMETER_COUNTS = {"yolox_nano": 912_159, "yolox_tiny": 5_055_855, "yolox_s": 8_968_255}


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize("name", {**NETWORKS, **CATALOG, **OFFICIAL_SIZES})
def test_catalog_entry_matches_network_and_official_size(name):
    entry = CATALOG[name]
    with torch.device("meta"):
        network = Network(NETWORKS[name], 80)
        unfused_count = count_parameters(network)
        with FlopCounterMode(display=False) as counter:
            network.fuse()(torch.zeros(1, 3, entry.input_side, entry.input_side))
    gflops = round(counter.get_total_flops() / 1e9, 1)
    assert (entry.parameter_count, entry.gflops) == (count_parameters(network), gflops)
    if name in YOLOX_PARAMETER_COUNTS:
        assert unfused_count == YOLOX_PARAMETER_COUNTS[name]
    if name in OFFICIAL_SIZES:
        parameter_count = unfused_count if name.startswith("yolov4") else entry.parameter_count
        assert (entry.input_side, parameter_count, gflops) == OFFICIAL_SIZES[name]
