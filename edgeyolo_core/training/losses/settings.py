"""The recipe keys that select the label assigner and the loss functions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import Settings, define_setting, require_choice, require_number
from edgeyolo_core.models.variant import TrainingMethod

_ANCHOR_BASED_ASSIGNERS = ("anchor_shape", "anchor_cost")
_ANCHOR_FREE_ASSIGNERS = ("simota", "atss", "task_aligned")
_ASSIGNER = require_choice("auto", *_ANCHOR_FREE_ASSIGNERS, *_ANCHOR_BASED_ASSIGNERS)
_SCORE_LOSS = require_choice("auto", "bce", "focal", "hybrid", "varifocal")
_BOX_LOSS = require_choice("auto", "giou", "diou", "ciou", "siou")
MAX_LOSS_WEIGHT = 1000
_WEIGHT = require_number(0, MAX_LOSS_WEIGHT)

_LOSS_FUNCTION_KEYS = ("score_loss", "late_score_loss", "box_loss", "closing_box_loss")
# The value of `auto` for each of those keys, by the value of `loss`.
_DEFAULT_LOSS_FUNCTIONS = {
    "per_cell": ("bce", "hybrid", "giou", "ciou"),
    "per_quality": ("varifocal", "varifocal", "giou", "giou"),
    "per_level": ("bce", "bce", "ciou", "ciou"),
    "per_image": ("bce", "bce", "ciou", "ciou"),
}

Self = TypeVar("Self", bound="LossSettings")


@dataclass(frozen=True)
class LossSettings(Settings):
    """The label assigner, the loss functions and the weights of the loss terms."""

    assigner: str = define_setting("auto", _ASSIGNER, "The label assigner; auto is the network's default.")
    early_assigner: str = define_setting(
        "auto", _ASSIGNER, "The initial label assigner; auto is atss before task_aligned, otherwise assigner."
    )
    early: float = define_setting(0.33, require_number(0, 1), "The fraction of the run that uses early_assigner.")
    anchor_iou: float = define_setting(
        0.213, require_number(0, 1), "The IoU threshold above which anchor_shape assigns extra anchors; 1 disables."
    )
    loss: str = define_setting(
        "auto",
        require_choice("auto", *_DEFAULT_LOSS_FUNCTIONS),
        "The weighting and normalization of the loss terms; auto is the network's default.",
    )
    score_loss: str = define_setting(
        "auto", _SCORE_LOSS, "The objectness and classification loss in stage 1; auto depends on loss."
    )
    late_score_loss: str = define_setting(
        "auto", _SCORE_LOSS, "The objectness and classification loss in stages 2 and 3."
    )
    box_loss: str = define_setting("auto", _BOX_LOSS, "The bounding box loss in stages 1 and 2; auto depends on loss.")
    closing_box_loss: str = define_setting("auto", _BOX_LOSS, "The bounding box loss in stage 3.")
    box_weight: float = define_setting(1.0, _WEIGHT, "The weight of the bounding box loss.")
    objectness_weight: float = define_setting(1.0, _WEIGHT, "The weight of the objectness loss.")
    class_weight: float = define_setting(1.0, _WEIGHT, "The weight of the classification loss.")
    label_smoothing: float = define_setting(
        0.0, require_number(0, 0.9), "The fraction by which an object's class targets move toward 0.5."
    )

    def resolve_auto_settings(self: Self, method: TrainingMethod) -> Self:
        """Return a copy in which every `auto` loss setting has the value that follows from the network's `method`."""
        assigner = method.assigner if self.assigner == "auto" else self.assigner
        loss = method.loss if self.loss == "auto" else self.loss
        defaults: dict[str, Any] = {
            "assigner": assigner,
            "early_assigner": "atss" if assigner == "task_aligned" else assigner,
            "loss": loss,
            **dict(zip(_LOSS_FUNCTION_KEYS, _DEFAULT_LOSS_FUNCTIONS[loss])),
        }
        return replace(self, **{key: value for key, value in defaults.items() if getattr(self, key) == "auto"})

    def check_head_compatibility(self, model_name: str, has_anchors: bool, has_objectness: bool) -> None:
        """Raise `UserError` if the head of `model_name` does not support the assigners or the loss.

        `has_anchors` and `has_objectness` describe that head.
        """
        supported = _ANCHOR_BASED_ASSIGNERS if has_anchors else _ANCHOR_FREE_ASSIGNERS
        head_type = "anchor-based" if has_anchors else "anchor-free"
        for key in ("assigner", "early_assigner"):
            if getattr(self, key) not in ("auto", *supported):
                raise UserError(
                    f"{key} is {getattr(self, key)}, but {model_name} is {head_type}. "
                    f"Use one of {', '.join(supported)}."
                )
        if not has_objectness and self.loss not in ("auto", "per_quality"):
            raise UserError(f"loss is {self.loss}, but {model_name} predicts no objectness. Use per_quality.")
        if not has_anchors and self.loss == "per_image":
            raise UserError(
                f"loss is per_image, but {model_name} is anchor-free. Use per_cell, per_quality or per_level."
            )
