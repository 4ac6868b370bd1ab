"""A detection network, assembled from the specifications of its backbone, neck and head."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

from torch import Tensor, nn

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import check_stride
from edgeyolo_core.model_file.format import ModelInfo
from edgeyolo_core.models.backbones.base import BackboneSpec
from edgeyolo_core.models.heads.base import HeadSpec, Prediction, Predictor
from edgeyolo_core.models.layers.attention import ATTENTION_MODULES, PointAttention
from edgeyolo_core.models.layers.convolutions import Conv, Shortcut, create_conv3x3, fuse_blocks
from edgeyolo_core.models.layers.stages import Elan
from edgeyolo_core.models.necks.base import NeckSpec
from edgeyolo_core.models.necks.slim import SlimNeckSpec
from edgeyolo_core.models.variant import TrainingMethod, Variant

DEFAULT_VARIANT = Variant()


@dataclass(frozen=True)
class NetworkSpec:
    """The architecture of a network, with its default training method and NMS overlap metric."""

    backbone: BackboneSpec
    neck: NeckSpec
    head: HeadSpec
    training_method: TrainingMethod
    strides: tuple[int, ...] = (8, 16, 32)
    nms_kind: str = "iou"

    def with_slim_neck(self, shuffle: str = DEFAULT_VARIANT.shuffle) -> NetworkSpec:
        """Return a copy with a slim-neck that uses `shuffle`. The output channels, and so the head, are unchanged."""
        return replace(self, neck=SlimNeckSpec(self.neck.out_channels, self.neck.activation, shuffle))

    def create_model_info(self, classes: tuple[str, ...], size_wh: tuple[int, int], origin: str) -> ModelInfo:
        """Return the model file metadata for `classes` and `origin`.

        Raise `UserError` unless the largest stride divides `size_wh`.
        """
        check_stride(size_wh, self.strides[-1])
        return ModelInfo(classes, size_wh, origin, self.strides[-1], nms_kind=self.nms_kind)


class AuxiliaryHead(nn.Module):
    """A second head for deep supervision, on intermediate feature maps of the neck. It is used only in training."""

    def __init__(self, in_channels: Sequence[int], spec: NetworkSpec, class_count: int) -> None:
        super().__init__()
        self.stems = nn.ModuleList(
            Conv(level_channels, out_channels, spec.neck.activation, 3)
            for level_channels, out_channels in zip(in_channels, spec.neck.out_channels)
        )
        self.head = spec.head.build(spec.neck.out_channels, spec.strides, class_count)

    def forward(self, features: Sequence[Tensor]) -> Prediction:
        """Project `features` to the input channels of the head, and return its prediction."""
        return self.head([stem(x) for stem, x in zip(self.stems, features)])


class Network(nn.Module):
    """A detection network with random weights. `gates` are the spatial attention modules between neck and head.

    Its input is float BGR from 0 to 255 in NCHW layout. The height and width must be multiples of the largest stride.

    Args:
        spec: The architecture.
        class_count: The number of classes that the head predicts.
        variant: Optional changes to the architecture.

    Raises:
        UserError: An option in `variant` would have no effect on this architecture.
    """

    def __init__(self, spec: NetworkSpec, class_count: int, variant: Variant = DEFAULT_VARIANT) -> None:
        super().__init__()
        if variant.neck == "slim" or isinstance(spec.neck, SlimNeckSpec):
            spec = spec.with_slim_neck(variant.shuffle)
        elif variant.shuffle != DEFAULT_VARIANT.shuffle:
            raise UserError(f"shuffle is {variant.shuffle}, but only a slim-neck has a channel shuffle. Add neck=slim.")
        self.spec = spec
        self.class_count = class_count
        # `variant` may be an instance of the subclass Recipe.
        self.variant = Variant(**variant.get_variant_overrides())
        self.backbone = spec.backbone.build()
        self.attention = ATTENTION_MODULES[variant.attention](self.backbone.out_channels[-1])
        self.neck = spec.neck.build(self.backbone.out_channels)
        attention_class = PointAttention if variant.sam else nn.Identity
        self.gates = nn.ModuleList(attention_class(channels) for channels in spec.neck.out_channels)
        self.head = spec.head.build(spec.neck.out_channels, spec.strides, class_count)
        auxiliary_channels = self.neck.auxiliary_channels
        self.auxiliary = AuxiliaryHead(auxiliary_channels, spec, class_count) if auxiliary_channels else None
        if variant.weighted_residuals:
            self._enable_weighted_residuals()
        if variant.rep_chains:
            self._reparameterize_elan_chains()

    def forward(self, images: Tensor) -> list[Prediction]:
        """Return the head's prediction for `images`, followed in training mode by that of any auxiliary head."""
        *finer, coarsest = self.backbone(images)
        features = self.neck([*finer, self.attention(coarsest)])
        predictions = [self.head([attention(x) for attention, x in zip(self.gates, features)])]
        if self.auxiliary is not None and self.training:
            predictions.append(self.auxiliary(features[len(self.gates) :]))
        return predictions

    def predict(self, images: Tensor) -> Tensor:
        """Return a (batch, cells, 5 + class_count) tensor for `images`.

        Its columns are the box center, box size, objectness and class probabilities.
        """
        return self(images)[0].to_tensor()

    def capture_predictor_inputs(self) -> list[Tensor]:
        """Return a list to which every later forward pass appends the input feature maps of each `Predictor`."""
        feature_maps: list[Tensor] = []
        for module in self.modules():
            if isinstance(module, Predictor):
                module.register_forward_pre_hook(lambda _, inputs: feature_maps.extend(inputs))
        return feature_maps

    def remap_classes(self, source_indices: Sequence[int | None]) -> None:
        """Replace the class layers. New class i copies old class `source_indices[i]`, or is reinitialized for None."""
        for module in list(self.modules()):
            if isinstance(module, Predictor):
                module.remap_classes(source_indices)
        self.class_count = len(source_indices)

    def fuse(self) -> Network:
        """Fuse every block in place, remove the auxiliary head, and return the network, for inference only."""
        self.auxiliary = None
        fuse_blocks(self)
        return self.eval()

    def _enable_weighted_residuals(self) -> None:
        shortcuts = [module for module in self.modules() if isinstance(module, Shortcut)]
        if not shortcuts:
            raise UserError("weighted_residuals is true, but this network has no residual block. Remove the setting.")
        for shortcut in shortcuts:
            shortcut.enable_weights()

    def _reparameterize_elan_chains(self) -> None:
        """Apply YOLOv7's planned re-parameterization: an ELAN concatenates, so its blocks get no identity branch."""
        plain_blocks = [
            (module.chain, index, block)
            for module in self.modules()
            if isinstance(module, Elan)
            for index, block in enumerate(module.chain)
            if isinstance(block, Conv) and block.conv.groups == 1
        ]
        if not plain_blocks:
            raise UserError(
                "rep_chains is true, but this network has no ELAN with plain convolutions. Remove the setting."
            )
        for chain, index, block in plain_blocks:
            chain[index] = create_conv3x3("N", block.conv.in_channels, block.conv.out_channels, block.activation_name)
