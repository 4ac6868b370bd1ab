"""Every network keeps the tensor names, shapes and parameter order that released checkpoints depend on."""

import json

import pytest
import torch

from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network
from edgeyolo_core.models.variant import Variant
from fixtures.released import read_compressed

RECORDS = json.loads(read_compressed("state_dicts.json"))


def format_test_id(record):
    return "+".join([record["network"], *(f"{key}={value}" for key, value in record["variant"].items())])


@pytest.mark.parametrize("record", RECORDS, ids=format_test_id)
def test_network_matches_released_state_dict(record):
    with torch.device("meta"):
        network = Network(NETWORKS[record["network"]], record["class_count"], Variant(**record["variant"]))
    assert {key: list(tensor.shape) for key, tensor in network.state_dict().items()} == record["shapes"]
    # last.pt stores the optimizer state by parameter index.
    assert [name for name, _ in network.named_parameters()] == record["parameters"]
