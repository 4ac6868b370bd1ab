"""The architecture options of a recipe, and the default training method of a network. Neither needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from edgeyolo_core.common.settings import BOOLEAN, Settings, define_setting, require_choice


@dataclass(frozen=True)
class TrainingMethod:
    """The values that a recipe's `assigner` and `loss` resolve to when they are auto."""

    assigner: str
    loss: str


@dataclass(frozen=True)
class Variant(Settings):
    """Optional changes to a network's architecture. A checkpoint stores them, because its weights depend on them."""

    neck: str = define_setting(
        "auto", require_choice("auto", "slim"), "slim replaces the neck of a new network with the slim-neck."
    )
    shuffle: str = define_setting(
        "transpose",
        require_choice("transpose", "linear"),
        "The channel shuffle of the slim-neck; a DLA supports only linear.",
    )
    attention: str = define_setting(
        "none",
        require_choice("none", "se", "cbam", "coordinate"),
        "An attention module after the backbone: se, cbam or coordinate.",
    )
    sam: bool = define_setting(False, BOOLEAN, "Point-wise spatial attention on each input feature map of the head.")
    weighted_residuals: bool = define_setting(
        False, BOOLEAN, "Each residual connection learns a weight for both of its inputs."
    )
    rep_chains: bool = define_setting(
        False, BOOLEAN, "Train the plain 3x3 convolutions of each ELAN with a parallel 1x1 branch."
    )

    def get_variant_overrides(self) -> dict[str, Any]:
        """Return the fields of `Variant` whose values differ from their defaults."""
        return {
            name: getattr(self, name)
            for name in Variant.get_field_names()
            if getattr(self, name) != getattr(Variant, name)
        }
