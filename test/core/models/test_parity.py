import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.models.checkpoints.native import load_checkpoint
from fixtures import parity


@pytest.mark.parametrize("name", parity.NETWORK_NAMES)
def test_network_matches_official_output_before_and_after_fusion(shared_directory, tmp_path, name):
    reference = parity.load_reference(name)
    checkpoint = parity.create_checkpoint(name)
    weight_abs_sum = sum(tensor.double().abs().sum().item() for tensor in checkpoint["model"].values())
    assert weight_abs_sum == pytest.approx(reference["weight_abs_sum"], rel=1e-9)
    torch.save(checkpoint, tmp_path / "any_name.pth")

    official = load_checkpoint(tmp_path / "any_name.pth")
    images = torch.from_numpy(reference["input"]).float()
    assert official.name == name
    with torch.no_grad():
        unfused_error = parity.compute_max_error(official.network.predict(images).numpy(), reference["output"])
        network = official.network.fuse().fuse()
        fused_error = parity.compute_max_error(network.predict(images).numpy(), reference["output"])
    print(f"{name}: {unfused_error:.2f} of the tolerance unfused, {fused_error:.2f} fused")
    assert max(unfused_error, fused_error) <= 1
    assert {key.rpartition(".")[2] for key in network.state_dict()} == {"weight", "bias"}
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())
