import copy

import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.models.layers.convolutions import Conv, RepConv
from edgeyolo_core.training.layer_optimization import convert_to_channels_last, freeze_module, optimize_cpu_convolutions


def compute_output_and_gradients(conv, features):
    features = features.clone().requires_grad_()
    output = conv(features)
    return output.float(), torch.autograd.grad(output.float().square().mean(), [features, *conv.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size_hw", [(8, 6), (7, 13), (2, 2), (1, 1)])
@pytest.mark.parametrize(("kernel_size", "stride", "groups"), [(1, 1, 1), (5, 1, 12), (5, 2, 12)])
def test_optimized_convolution_has_same_output_and_gradients(kernel_size, stride, groups, size_hw, dtype):
    torch.manual_seed(0)
    reference = torch.nn.Conv2d(12, 12, kernel_size, stride, kernel_size // 2, groups=groups, bias=groups == 1)
    optimized = copy.deepcopy(reference)
    convert_to_channels_last(optimized)
    optimize_cpu_convolutions(optimized)
    assert "forward" in vars(optimized)
    features = torch.randn(3, *size_hw, 12).permute(0, 3, 1, 2).to(dtype)
    expected = compute_output_and_gradients(reference, features.float())
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        actual = compute_output_and_gradients(optimized, features)
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    for actual_tensor, expected_tensor in zip((actual[0], *actual[1]), (expected[0], *expected[1])):
        assert (actual_tensor - expected_tensor).abs().max() <= tolerance * expected_tensor.abs().max()


def test_frozen_module_keeps_its_output_and_state_dict():
    torch.manual_seed(0)
    module = torch.nn.Sequential(Conv(3, 8, "relu", 3, 2), RepConv(8, 8, "silu"))
    images = torch.randn(2, 3, 16, 16) * 50 + 100
    # A forward pass in training mode gives the batch norms non-trivial statistics.
    module(images)
    reference = copy.deepcopy(module).eval()
    freeze_module(module)
    output = module(images)
    assert not output.requires_grad
    torch.testing.assert_close(output, reference(images), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), rtol=0, atol=0)
