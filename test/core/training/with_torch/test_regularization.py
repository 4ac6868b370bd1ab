import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn

from edgeyolo_core import UserError
from edgeyolo_core.datasets.dataset import Split
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network
from edgeyolo_core.training.anchor_clustering import fit_anchors
from edgeyolo_core.training.regularization import apply_adversarial_perturbation, apply_drop_block, convert_to_cmbn
from fixtures.heads import decode_zero_logits


def test_drop_block_zeroes_7x7_squares_and_preserves_mean():
    dropped = apply_drop_block(torch.ones(8, 200, 20, 20), 0.05, torch.Generator().manual_seed(0))
    is_zero = (dropped == 0).flatten(0, 1)
    assert (is_zero.float().mean().item(), dropped.mean().item()) == (pytest.approx(0.05, abs=0.005), pytest.approx(1))
    zero_counts = is_zero.sum((1, 2))
    assert zero_counts[zero_counts > 0].min() == 49
    assert (is_zero[zero_counts == 49].any(1).sum(1) == 7).all()
    assert is_zero[:, [0, -1], [0, -1]].any(0).all()


def test_cmbn_pools_micro_batches_and_resets_after_each_step():
    network = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12, momentum=0.5))
    convert_to_cmbn(network, micro_batch_count=2)
    (norm,) = network
    first = torch.tensor([0.0, 2]).view(2, 1, 1, 1)
    second = torch.tensor([4.0, 6]).view(2, 1, 1, 1)
    # The first micro-batch has mean 1 and variance 1. Both together have mean 3 and variance 5.
    for expected_statistics in ([1.5, 3], [2.25, 4]):
        assert norm(first).flatten().tolist() == pytest.approx([-1, 1])
        assert norm(second).flatten().tolist() == pytest.approx([1 / 5**0.5, 3 / 5**0.5])
        assert [norm.running_mean.item(), norm.running_var.item()] == pytest.approx(expected_statistics)
    assert norm.eval()(first).flatten().tolist() == pytest.approx([-2.25 / 2, -0.25 / 2])


def test_convert_to_cmbn_preserves_state_dict_order_tensors_and_modes():
    network = Network(NETWORKS["yolov7_tiny"], 1)
    network.backbone.eval().requires_grad_(False)

    def describe_network():
        tensors = network.state_dict(keep_vars=True)
        return [(key, id(tensor)) for key, tensor in tensors.items()], [module.training for module in network.modules()]

    expected = describe_network()
    convert_to_cmbn(network, micro_batch_count=2)
    assert describe_network() == expected
    assert not any(type(module) is nn.BatchNorm2d for module in network.modules())


def test_adversarial_perturbation_moves_pixels_against_confidence_gradient():
    def run_fake_network(images):
        prediction = decode_zero_logits("edgeyolo")
        logit = (images * torch.tensor([1, -2, 0, 1]) / 255).sum()
        return [prediction._replace(objectness=prediction.objectness + logit)]

    perturbed = apply_adversarial_perturbation(torch.tensor([100.0, 100, 100, 1]), run_fake_network, 4)
    assert perturbed.tolist() == [96, 104, 100, 0]


def create_split(sizes_wh, ignored=()):
    """Return a split of one 1280x640 image, which a 320x320 input scales by 1/4."""
    xyxy = np.array([(5, 5, 5 + width, 5 + height) for width, height in (*sizes_wh, *ignored)], float)
    return Split(
        files=np.array([b"a.jpg"]),
        image_ids=np.array(["1"]),
        sizes_wh=np.array([[1280, 640]]),
        box_offsets=np.array([0, len(xyxy)]),
        xyxy=xyxy,
        class_id=np.zeros(len(xyxy), np.int32),
        ignored=np.arange(len(xyxy)) >= len(sizes_wh),
        area=(xyxy[:, 2:] - xyxy[:, :2]).prod(1),
        polygon_spans=np.zeros((len(xyxy), 2), int),
        polygon_points=np.zeros((0, 2)),
    )


def test_fit_anchors_clusters_box_sizes_in_input_pixels_in_ascending_order():
    anchors = [[4, 8], [20, 10], [16, 40], [90, 30], [50, 100], [200, 140]]
    sizes = [(4 * width * factor, 4 * height * factor) for width, height in anchors[::-1] for factor in (1 / 1.1, 1.1)]
    network = Network(NETWORKS["yolov4_tiny"], 1)
    fit_anchors(network, create_split(sizes, ignored=[(1200, 10)]), (320, 320))
    np.testing.assert_allclose(network.head.anchors, [anchors[:3], anchors[3:]], rtol=1e-4)
    with pytest.raises(UserError, match="6 distinct box sizes, but the train split has 2"):
        fit_anchors(network, create_split(sizes[:2] * 9), (320, 320))
