import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn

from edgeyolo_core import UserError
from edgeyolo_core.models.backbones.elan import SpaceToDepth
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.layers import attention
from edgeyolo_core.models.layers.convolutions import RepConv, Shortcut
from edgeyolo_core.models.necks.slim import GsConv
from edgeyolo_core.models.network import Network
from edgeyolo_core.models.variant import Variant

# One channel. Its mean is 1, its row means are 0.5 and 1.5, and its column means are -0.5 and 2.5.
FEATURE_MAP = torch.tensor([[[[-1.0, 2], [0, 3]]]])


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def set_identity_weights(module):
    """Make each layer of `module` copy its first input channel to its first output channel, and zero the others."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            for parameter in layer.parameters():
                parameter.data.zero_()
            layer.weight.data[0, 0, layer.kernel_size[0] // 2, layer.kernel_size[1] // 2] = 1
        elif isinstance(layer, nn.BatchNorm2d):
            layer.running_var.fill_(1 - layer.eps)
    return module.eval()


def hard_swish(x):
    return x * (x + 3) / 6


@pytest.mark.parametrize(
    ("attention_class", "formula"),
    [
        (attention.SqueezeExcite, lambda x, row, column: x * sigmoid(1)),
        (attention.EffectiveSqueezeExcite, lambda x, row, column: x * (1 / 6 + 0.5)),
        (attention.PointAttention, lambda x, row, column: x * sigmoid(x)),
        (attention.Cbam, lambda x, row, column: x * sigmoid(1 + 3) * sigmoid(x * sigmoid(1 + 3))),
        (
            attention.CoordinateAttention,
            lambda x, row, column: x * sigmoid(hard_swish(0.5 + row)) * sigmoid(hard_swish(3 * column - 0.5)),
        ),
    ],
)
def test_attention_module_matches_closed_form(attention_class, formula):
    expected = [formula(x, *divmod(index, 2)) for index, x in enumerate([-1, 2, 0, 3])]
    assert set_identity_weights(attention_class(1))(FEATURE_MAP).flatten().tolist() == pytest.approx(expected, abs=1e-6)


def get_channel_order(conv):
    """Return the output of `conv` when its dense half outputs 0 to 3, and its depthwise half 4 to 7."""
    for block, first in ((conv.dense, 0), (conv.depthwise, 4)):
        block.conv.weight.data.zero_()
        block.norm.bias.data = torch.arange(first, first + 4.0)
    return conv.eval()(torch.ones(1, 2, 1, 1)).flatten().tolist()


def test_gs_conv_transpose_shuffle_interleaves_channels():
    assert get_channel_order(GsConv(2, 8, "none", "transpose")) == [0, 4, 1, 5, 2, 6, 3, 7]


def test_gs_conv_linear_shuffle_applies_convolution_and_relu_and_keeps_stride():
    conv = GsConv(2, 8, "none", "linear", 3, 2)
    conv.linear.weight.data = (torch.eye(8).flip(0) - torch.eye(8))[:, :, None, None]
    assert get_channel_order(conv) == [7, 5, 3, 1, 0, 0, 0, 0]
    assert conv(torch.ones(1, 2, 8, 6)).shape == (1, 8, 4, 3)


def test_space_to_depth_uses_column_major_order():
    assert SpaceToDepth()(FEATURE_MAP).flatten().tolist() == [-1, 0, 2, 3]


@pytest.mark.parametrize(("weights", "expected"), [([1, 3], 0.25 * 10 + 0.75 * 2), ([-1, 3], 2)])
def test_weighted_shortcut_computes_mean_with_non_negative_weights(weights, expected):
    shortcut = Shortcut()
    inputs = (torch.tensor(10.0), torch.tensor(2.0))
    assert shortcut(*inputs) == 12
    shortcut.enable_weights()
    shortcut.weights.data = torch.tensor(weights).float()
    assert shortcut(*inputs).item() == pytest.approx(expected, abs=1e-3)


def create_meta_network(name, **variant):
    """Create the network on torch's meta device, which allocates no weights."""
    with torch.device("meta"):
        return Network(NETWORKS[name], 1, Variant(**variant))


@pytest.mark.parametrize(
    ("name", "variant", "expected_count"),
    [("yolov7", {}, 3), ("yolov7", {"rep_chains": True}, 35), ("ppyoloe_s", {}, 11)],
)
def test_rep_conv_has_no_identity_branch_inside_residual_or_concatenation(name, variant, expected_count):
    blocks = [module for module in create_meta_network(name, **variant).modules() if isinstance(module, RepConv)]
    assert [block.identity_norm for block in blocks] == [None] * expected_count


@pytest.mark.parametrize("name", ["edgeyolo_s", "yolov7_e6e", "ppyoloe_m", "yolov4"])
def test_slim_neck_keeps_output_shape_and_reduces_parameter_count(name):
    default = create_meta_network(name)
    slim = create_meta_network(name, neck="slim")
    images = torch.zeros(2, 3, 128, 192, device="meta")
    assert slim.predict(images).shape == default.predict(images).shape
    assert sum(map(torch.numel, slim.neck.parameters())) < 0.75 * sum(map(torch.numel, default.neck.parameters()))


def test_auxiliary_head_runs_only_in_training_mode():
    network = create_meta_network("yolov7_e6e")
    images = torch.zeros(2, 3, 128, 128, device="meta")
    assert [prediction.boxes.shape for prediction in network(images)] == [(2, 3 * (256 + 64 + 16 + 4), 4)] * 2
    assert len(network.eval()(images)) == 1


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"shuffle": "linear"}, "Add neck=slim"),
        ({"weighted_residuals": True}, "no residual block"),
        ({"rep_chains": True}, "no ELAN"),
    ],
)
def test_network_rejects_variant_option_without_effect(variant, message):
    with pytest.raises(UserError, match=message):
        create_meta_network("yolov4_tiny", **variant)
