"""Translation of Darknet layers to ONNX nodes."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

from edgeyolo_core.common.settings import MAX_INPUT_SIDE
from edgeyolo_core.export.importers.darknet.cfg import MAX_VALUE, UNSUPPORTED_HINT, Section
from edgeyolo_core.export.importers.darknet.heads import YoloHead, parse_head
from edgeyolo_core.export.importers.darknet.weights import ConvolutionSpec
from edgeyolo_core.model_file.graph_builder import GraphBuilder
from edgeyolo_core.model_file.onnx_loader import MAX_NODES

IMAGE_TENSOR_NAME = "image"

_ACTIVATIONS: dict[str, Callable[[GraphBuilder, str], str]] = {
    "linear": lambda op, x: x,
    "leaky": lambda op, x: op("LeakyRelu", x, alpha=0.1),
    "relu": lambda op, x: op("Relu", x),
    "logistic": lambda op, x: op("Sigmoid", x),
    "swish": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "mish": lambda op, x: op("Mul", x, op("Tanh", op("Softplus", x))),
}
# Keys that affect only training, logging or scheduling, and two thresholds that only OpenCV reads.
_IGNORED_KEYS = "stopbackward onlyforward dont_update burnin_update train_only_bn learning_rate stream wait_stream"
_IGNORED_KEYS_BY_LAYER = {
    "convolutional": "assisted_excitation grad_centr",
    "dropout": "probability dropblock dropblock_size_rel dropblock_size_abs",
    "yolo": """
        max show_details max_delta counters_per_class label_smooth_eps objectness_smooth iou_normalizer obj_normalizer
        cls_normalizer delta_normalizer uc_normalizer iou_loss iou_thresh_kind jitter resize focal_loss ignore_thresh
        truth_thresh iou_thresh random beta_nms beta1 thresh nms_threshold
    """,
}


class _FeatureMap(NamedTuple):
    name: str
    channels: int
    stride: int


class DarknetGraph:
    """The ONNX nodes, convolution shapes and heads for the layer `sections` of a cfg.

    The size of every feature map must be the input size divided by a stride, so that the input size can be symbolic.
    The constructor raises `UserError` for an invalid or unsupported layer.
    """

    def __init__(self, sections: Sequence[Section]) -> None:
        self.op = GraphBuilder()
        self.convolutions: list[ConvolutionSpec] = []
        self.heads: list[YoloHead] = []
        # By layer index. A [yolo] layer has None.
        self._layer_outputs: list[_FeatureMap | None] = []
        layer_builders: dict[str, Callable[[Section], _FeatureMap | None]] = {
            "convolutional": self._add_convolution,
            "maxpool": partial(self._add_pooling, "MaxPool"),
            "local_avgpool": partial(self._add_pooling, "AveragePool"),
            "upsample": self._add_upsample,
            "reorg3d": self._add_reorg,
            "route": self._add_route,
            "shortcut": self._add_shortcut,
            "sam": self._add_spatial_attention,
            "dropout": self._get_previous_output,
            "yolo": self._add_head,
        }
        for section in sections:
            if section.name not in layer_builders:
                raise section.create_error(f"is not supported. {UNSUPPORTED_HINT}")
            self._layer_outputs.append(layer_builders[section.name](section))
            self._check_limits(section)
            section.require_values(dontload=0, dontloadscales=0, clip=0)
            section.reject_unread_keys(f"{_IGNORED_KEYS} {_IGNORED_KEYS_BY_LAYER.get(section.name, '')}".split())

    @property
    def stride(self) -> int:
        """The maximum stride of any feature map, which must divide the input size."""
        return max(output.stride for output in self._layer_outputs if output)

    def _check_limits(self, section: Section) -> None:
        """Bound the quantities that layers without weights can grow, which the weights file's size does not bound."""
        _, channels, stride = self._layer_outputs[-1] or _FeatureMap("", 1, 1)
        for quantity, value, limit in (
            ("channel count", channels, MAX_VALUE),
            ("stride", stride, MAX_INPUT_SIDE),
            ("node count", len(self.op.nodes), MAX_NODES),
        ):
            if value > limit:
                raise section.create_error(f"increases the {quantity} to {value:,}, but the limit is {limit:,}.")

    def _get_previous_output(self, section: Section) -> _FeatureMap:
        return self._get_layer_output(section, "", -1) if self._layer_outputs else _FeatureMap(IMAGE_TENSOR_NAME, 3, 1)

    def _get_layer_output(self, section: Section, key: str, index: int) -> _FeatureMap:
        layer_count = len(self._layer_outputs)
        if not -layer_count <= index < layer_count:
            raise section.create_error(f"refers to layer {index}, but only {layer_count} layers precede it.", key)
        output = self._layer_outputs[index]
        if output is None:
            raise section.create_error("reads a [yolo] layer, which is not supported. Is a [route] missing?", key)
        return output

    def _get_referenced_outputs(self, section: Section, key: str, *other_inputs: _FeatureMap) -> list[_FeatureMap]:
        """Return the outputs of the layers that `key` lists. They and `other_inputs` must have the same stride."""
        outputs = [self._get_layer_output(section, key, index) for index in section.get_integers(key)]
        strides = sorted({feature_map.stride for feature_map in (*outputs, *other_inputs)})
        if len(strides) > 1:
            raise section.create_error(f"combines feature maps of different sizes, at strides {strides}.", key)
        return outputs

    def _add_activation(self, section: Section, input_name: str, default: str = "linear") -> str:
        return _ACTIVATIONS[section.get_choice("activation", _ACTIVATIONS, default)](self.op, input_name)

    def _slice_channels(self, source: _FeatureMap, start: int, end: int) -> str:
        return source.name if end - start == source.channels else self.op("Slice", source.name, [start], [end], [1])

    def _add_convolution(self, section: Section) -> _FeatureMap:
        source = self._get_previous_output(section)
        filters, size, stride, groups = (section.get_integer(key, 1) for key in ("filters", "size", "stride", "groups"))
        section.require_values(
            stride_x=stride, stride_y=stride, dilation=1, antialiasing=0, binary=0, xnor=0, flipped=0
        )
        padding = section.get_integer("padding", 0, minimum=0)
        if section.get_flag("pad"):
            padding = size // 2
        _check_padding(section, size, stride, 2 * padding)
        if source.channels % groups or filters % groups:
            raise section.create_error(f"must divide {source.channels} channels and {filters} filters.", "groups")
        # A list, so that both keys count as read.
        batch_norm_flags = [section.get_flag("batch_normalize"), section.get_flag("cbn")]
        spec = ConvolutionSpec(
            kernel_name=f"layer_{len(self._layer_outputs)}/kernel",
            bias_name=f"layer_{len(self._layer_outputs)}/bias",
            kernel_shape=(filters, source.channels // groups, size, size),
            has_batch_norm=any(batch_norm_flags),
        )
        self.convolutions.append(spec)
        window: dict[str, Any] = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
        name = self.op("Conv", source.name, spec.kernel_name, spec.bias_name, group=groups, **window)
        return _FeatureMap(self._add_activation(section, name, "logistic"), filters, source.stride * stride)

    def _add_pooling(self, op_type: str, section: Section) -> _FeatureMap:
        source = self._get_previous_output(section)
        stride = section.get_integer("stride", 1)
        size = section.get_integer("size", stride)
        section.require_values(stride_x=stride, stride_y=stride, maxpool_depth=0, antialiasing=0)
        padding = section.get_integer("padding", size - 1, minimum=0)
        _check_padding(section, size, stride, padding)
        # Darknet pads the top and left by half, rounded down. The other edges need only what the last window covers.
        pads = [padding // 2] * 2 + [max(0, size - stride - padding // 2)] * 2
        name = self.op(op_type, source.name, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads)
        return _FeatureMap(name, source.channels, source.stride * stride)

    def _add_upsample(self, section: Section) -> _FeatureMap:
        source = self._get_previous_output(section)
        factor = section.get_integer("stride", 2)
        section.require_values(scale=1)
        if source.stride % factor:
            raise section.create_error(f"must divide the feature map's stride, {source.stride}.", "stride")
        attributes: dict[str, Any] = {
            "mode": "nearest",
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "floor",
        }
        name = self.op("Resize", source.name, "", [1.0, 1.0, factor, factor], **attributes)
        return _FeatureMap(name, source.channels, source.stride // factor)

    def _add_reorg(self, section: Section) -> _FeatureMap:
        source = self._get_previous_output(section)
        stride = section.get_integer("stride", 1)
        section.require_values(reverse=0)
        name = self.op("SpaceToDepth", source.name, blocksize=stride)
        return _FeatureMap(name, source.channels * stride**2, source.stride * stride)

    def _add_route(self, section: Section) -> _FeatureMap:
        sources = self._get_referenced_outputs(section, "layers")
        groups = section.get_integer("groups", 1)
        group_id = section.get_integer("group_id", 0, minimum=0)
        if group_id >= groups or any(source.channels % groups for source in sources):
            raise section.create_error(
                f"cannot select group {group_id} of {groups} equal channel groups. Fix groups= or group_id=."
            )
        channel_counts = [source.channels // groups for source in sources]
        slice_names = [
            self._slice_channels(source, group_id * count, (group_id + 1) * count)
            for source, count in zip(sources, channel_counts)
        ]
        name = self.op("Concat", *slice_names, axis=1) if len(slice_names) > 1 else slice_names[0]
        return _FeatureMap(name, sum(channel_counts), sources[0].stride)

    def _add_shortcut(self, section: Section) -> _FeatureMap:
        total = self._get_previous_output(section)
        section.get_choice("weights_type", ["none"], "none")
        for residual in self._get_referenced_outputs(section, "from", total):
            # If the channel counts differ, Darknet adds only the channels that both have.
            overlap = min(total.channels, residual.channels)
            name = self.op("Add", self._slice_channels(total, 0, overlap), self._slice_channels(residual, 0, overlap))
            if overlap < total.channels:
                name = self.op("Concat", name, self._slice_channels(total, overlap, total.channels), axis=1)
            total = total._replace(name=name)
        return total._replace(name=self._add_activation(section, total.name))

    def _add_spatial_attention(self, section: Section) -> _FeatureMap:
        attention = self._get_previous_output(section)
        sources = self._get_referenced_outputs(section, "from", attention)
        if [source.channels for source in sources] != [attention.channels]:
            raise section.create_error(f"must refer to one layer of {attention.channels} channels.", "from")
        # Darknet's [sam] implements only these activations.
        section.get_choice("activation", ["linear", "leaky", "relu", "logistic"], "linear")
        return attention._replace(name=self._add_activation(section, self.op("Mul", attention.name, sources[0].name)))

    def _add_head(self, section: Section) -> None:
        source = self._get_previous_output(section)
        has_sigmoid = any(node.op_type == "Sigmoid" and node.output[0] == source.name for node in self.op.nodes)
        self.heads.append(parse_head(section, source.name, source.channels, source.stride, has_sigmoid, self.heads))


def _check_padding(section: Section, size: int, stride: int, total_padding: int) -> None:
    if not size - stride <= total_padding < size:
        raise section.create_error(
            f"has size={size}, stride={stride} and a total padding of {total_padding} pixels, so its output size is "
            "not its input size divided by the stride. That is not supported. Is pad=1 missing?"
        )
