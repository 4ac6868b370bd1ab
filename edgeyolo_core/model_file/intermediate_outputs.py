"""In-place edits of a model file's graph that end it earlier or add outputs."""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper

from edgeyolo_core.model_file.format import OUTPUT_NAME, get_dimensions
from edgeyolo_core.model_file.graph_builder import GraphBuilder
from edgeyolo_core.model_file.graph_partition import (
    find_convolutional_subgraph,
    list_graph_operations,
    remove_unused_nodes,
)


def expose_all_candidates(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make `model` output the candidates of all grid cells in cell order, before the top-k selection, and return it."""
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output}
    # An exported graph ends by gathering the top rows from the padded candidates. Any other graph is left unchanged.
    last_node = producers.get(OUTPUT_NAME)
    if last_node and last_node.input:
        pad_node = producers.get(last_node.input[0])
        if pad_node and pad_node.op_type == "Pad":
            graph.output[0].CopyFrom(helper.make_tensor_value_info(pad_node.input[0], TensorProto.FLOAT, None))
    return model


def remove_top_k(model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply `expose_all_candidates` to `model`, remove the unused nodes, restore the output's name, and return it.

    All backends run this graph. Postprocessing sorts only the candidates that pass the score threshold, which is faster
    than selecting 2048.
    """
    graph = expose_all_candidates(model).graph
    remove_unused_nodes(graph)
    old_name = graph.output[0].name
    graph.output[0].name = OUTPUT_NAME
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [OUTPUT_NAME if name == old_name else name for name in names]
    return model


def remove_decoding(model: onnx.ModelProto) -> onnx.ModelProto:
    """End `model` at its last convolutions, to time them, and return it. The output keeps only its fixed shape."""
    graph = model.graph
    builder = GraphBuilder("convolutions/")
    operations = list_graph_operations(graph)
    subgraph = [operations[index] for index in sorted(find_convolutional_subgraph(operations))]
    consumed = {name for operation in subgraph for name in operation.inputs}
    convolution_outputs = [name for operation in subgraph if operation.is_convolution for name in operation.outputs]
    feature_maps = [name for name in convolution_outputs if name not in consumed]
    # The output depends on one element of each feature map, so that none is pruned.
    elements = [builder("Reshape", builder("Slice", name, [0] * 4, [1] * 4), [1]) for name in feature_maps]
    last_node = next(node for node in graph.node if OUTPUT_NAME in node.output)
    last_node.output[0] = "convolutions/unused"
    total = builder("Sum", *(builder("Cast", element, to=TensorProto.FLOAT) for element in elements))
    builder("Expand", total, get_dimensions(graph.output[0]), output=OUTPUT_NAME)
    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.constants)
    remove_unused_nodes(graph)
    return model


def expose_feature_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply `expose_all_candidates` to `model`, add the inputs of its last convolutions as outputs, and return it."""
    graph = expose_all_candidates(model).graph
    feature_maps = []
    required_names = {graph.output[0].name}
    for node in reversed(graph.node):
        if required_names.isdisjoint(node.output):
            continue
        if node.op_type == "Conv":
            feature_maps.append(node.input[0])
        else:
            required_names.update(node.input)
    for name in dict.fromkeys(feature_maps):
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    return model
