"""The constant inputs of a training run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeyolo_core.datasets.dataset import Dataset
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.models.checkpoints.native import Checkpoint
from edgeyolo_core.models.network import Network
from edgeyolo_core.training.recipe import Recipe


@dataclass(frozen=True)
class RunConfig:
    """The inputs of a run, which are constant during training."""

    directory: Path
    recipe: Recipe
    dataset: Dataset
    fingerprint: str
    network_name: str
    info: ModelInfo
    is_pretrained: bool

    def create_checkpoint(self, network: Network, **optional_fields: Any) -> Checkpoint:
        """Return a checkpoint of `network` with this run's metadata, and with `optional_fields` of `Checkpoint`."""
        info = self.info
        return Checkpoint(
            self.network_name, network, info.classes, info.default_wh, info.origin, tile=info.tile, **optional_fields
        )
