"""Compares the packaged archives with the torch modules. If they differ, run scripts/generate_official_archives.py."""

import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.export.from_official import convert_official, fuse_weights
from edgeyolo_core.export.verification import create_probe_images, describe_mismatch
from edgeyolo_core.model_file.format import get_model_metadata
from edgeyolo_core.models.checkpoints.official import OfficialCheckpoint
from edgeyolo_core.models.checkpoints.official_archive import HEAD_LAYER_INDICES, read_layout
from edgeyolo_core.models.checkpoints.official_keys import describe_layout
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.heads.base import MAX_LOG_SIZE
from fixtures.networks import create_randomized_network, to_nchw_tensor


@pytest.mark.parametrize("name", HEAD_LAYER_INDICES)
@torch.no_grad()
def test_archive_matches_torch_modules(name, tmp_path):
    assert read_layout(name) == describe_layout(NETWORKS[name])

    network = create_randomized_network(name)
    classes = ("a", "b", "c")
    # The box widths of the coarsest level then depend on the clamp.
    network.head.levels[2].predictor.box.bias[2] = 2 * MAX_LOG_SIZE
    weights = {key: tensor.float().numpy().copy() for key, tensor in network.state_dict().items()}
    # Wide enough for the 9x9 and 13x13 pools to differ.
    images = create_probe_images(1, (256, 96))
    expected_cells = network.predict(to_nchw_tensor(images))[0].numpy()

    fused_weights = {key: torch.tensor(array) for key, array in fuse_weights(name, weights).items()}
    torch.testing.assert_close(fused_weights, dict(network.fuse().state_dict()), rtol=1e-5, atol=1e-5)

    # The conversion itself compares the unfused graph with the fused one.
    model = convert_official(tmp_path, OfficialCheckpoint(name, weights, 3, classes, name), None, (64, 64))
    assert describe_mismatch(load_graph(model, name)(images)[0], expected_cells) == ""
    assert get_model_metadata(model) == network.spec.create_model_info(classes, (64, 64), name).to_json()
