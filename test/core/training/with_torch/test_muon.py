import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network
from edgeyolo_core.training.muon import Muon, orthogonalize
from edgeyolo_core.training.optimizers import create_optimizer
from edgeyolo_core.training.recipe import Recipe

BETAS = (0.9, 0.999)


def run_steps(optimizer, parameters, gradients):
    for step_gradients in zip(*gradients):
        for parameter, gradient in zip(parameters, step_gradients):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view_as(parameter))
        optimizer.step()


@pytest.mark.parametrize("shape", [(16, 72), (72, 16)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(shape, dtype):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(-6, -4.5, 16) @ right
    result, zero_result = orthogonalize(torch.stack([matrix, 0 * matrix]), dtype)
    singular_values = left.T @ result @ right.T
    torch.testing.assert_close(singular_values, 0.95 * torch.eye(16), rtol=0.3, atol=0.06)
    assert not zero_result.any()


def test_muon_matches_torch_for_channels_last_kernels_and_adamw_for_other_parameters():
    torch.manual_seed(0)
    initial = [torch.randn(shape) for shape in [(16, 8, 3, 3), (16, 8, 3, 3), (16, 1, 3, 3), (16,)]]
    gradients = [torch.randn(3, *tensor.shape) for tensor in initial]
    actual = [tensor.clone() for tensor in initial]
    actual[:2] = (tensor.to(memory_format=torch.channels_last) for tensor in actual[:2])
    run_steps(Muon([{"params": actual, "weight_decay": 0.1}], 0.01, BETAS, torch.float32), actual, gradients)

    matrices = [tensor.flatten(1).clone() for tensor in initial[:2]]
    run_steps(torch.optim.Muon(matrices, 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"), matrices, gradients[:2])
    others = [tensor.clone() for tensor in initial[2:]]
    run_steps(torch.optim.AdamW(others, 0.01, BETAS, weight_decay=0.1), others, gradients[2:])
    for start, result, expected in zip(initial, actual, [*matrices, *others]):
        # torch orthogonalizes in bfloat16.
        assert (result - expected.view_as(start)).norm() < 0.03 * (result - start).norm()


@pytest.mark.parametrize(
    ("name", "is_pretrained", "expected"),
    [("auto", True, [0.5, 1, 10]), ("adamw", True, [0.5, 1, 1]), ("muon", False, [1] * 3)],
)
def test_learning_rate_multipliers_of_backbone_box_layer_and_class_layer(name, is_pretrained, expected):
    network = Network(NETWORKS["yolox_nano"], 2)
    optimizer = create_optimizer(network, Recipe(optimizer=name, pretrained_rate=0.5), is_pretrained, None)
    multipliers = {item: group["rate_share"] for group in optimizer.param_groups for item in group["params"]}
    predictor = network.head.levels[0].predictor
    layers = (network.backbone.stem[0].conv, predictor.box, predictor.classes)
    assert [multipliers[layer.weight] for layer in layers] == expected
