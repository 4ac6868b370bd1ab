"""Conversion of a graph from any opset to `OPSET`.

ONNX's version converter upgrades older graphs, but cannot downgrade Split, Resize and other operators.
"""

from __future__ import annotations

import copy

import onnx
from onnx import helper, numpy_helper, version_converter

from edgeyolo_core.export.assemble import OPSET, lift_constants
from edgeyolo_core.model_file.graph_builder import GraphBuilder

_MAX_SLICE_END = 2**31 - 1


def convert_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` at `OPSET`. The caller must verify its outputs against those of `model`.

    Raises:
        ValueError: An operator or attribute has no equivalent, or the opset of `model` is too old.
    """
    (source_opset,) = (opset.version for opset in model.opset_import)
    if source_opset < OPSET:
        try:
            converted = version_converter.convert_version(model, OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise ValueError(f"opset {source_opset} is too old") from error
        lift_constants(converted.graph)
        return converted
    converted = copy.deepcopy(model)
    converted.opset_import[0].version = OPSET
    graph = converted.graph
    op = GraphBuilder("lowered/")
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in model.graph.node:
        _lower_node(op, copy.deepcopy(node), source_opset, constants)
    del graph.node[:]
    graph.node.extend(op.nodes)
    graph.initializer.extend(op.constants)
    return converted


def _lower_node(
    op: GraphBuilder, node: onnx.NodeProto, source_opset: int, constants: dict[str, onnx.TensorProto]
) -> None:
    output = node.output[0]
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    if node.op_type == "HardSwish":
        op("Mul", node.input[0], op("HardSigmoid", node.input[0], alpha=1 / 6, beta=0.5), output=output)
    elif node.op_type == "Mish":
        op("Mul", node.input[0], op("Tanh", op("Softplus", node.input[0])), output=output)
    elif node.op_type == "Shape" and attributes:
        start = attributes.get("start", 0)
        end = attributes.get("end", _MAX_SLICE_END)
        op("Slice", op("Shape", node.input[0]), [start], [end], [0], output=output)
    else:
        # In opset 13, every reduction but ReduceSum takes its axes as an attribute.
        needs_axes_attribute = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
        if needs_axes_attribute and len(node.input) > 1 and node.input[1] in constants:
            node.attribute.append(helper.make_attribute("axes", numpy_helper.to_array(constants[node.input.pop()])))
        _remove_newer_attributes(node, source_opset)
        op.nodes.append(node)


def _remove_newer_attributes(node: onnx.NodeProto, source_opset: int) -> None:
    try:
        target_attributes = onnx.defs.get_schema(node.op_type, OPSET).attributes
        source_attributes = onnx.defs.get_schema(node.op_type, source_opset).attributes
    except onnx.defs.SchemaError as error:
        raise ValueError(f"that opset has no {node.op_type} operator") from error
    for item in [item for item in node.attribute if item.name not in target_attributes]:
        value = helper.get_attribute_value(item)
        # An older Split makes equal parts by default, and a detector has no empty tensor that needs allowzero.
        is_redundant = item.name in ("num_outputs", "allowzero") or (item.name == "dilations" and set(value) == {1})
        if not is_redundant and value != helper.get_attribute_value(source_attributes[item.name].default_value):
            raise ValueError(f"that opset's {node.op_type} has no {item.name} attribute")
        node.attribute.remove(item)
