"""Rewrites an FP32 graph so that ONNX Runtime reproduces the rounding errors of FP16 and INT8 hardware."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def create_session(serialized_model):
    options = onnxruntime.SessionOptions()
    # Graph optimization would remove the rounding nodes.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(serialized_model, options, providers=["CPUExecutionProvider"])


def _replace_nodes(model, nodes):
    graph = model.graph
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))


def _add_constant(model, value, dtype=np.float32):
    name = f"fake_constant_{len(model.graph.initializer)}"
    model.graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
    return name


def emulate_fp16(model, node_names):
    """Round the weights and outputs of the nodes `node_names` to 11 significant bits, with overflow at 65,536."""
    splitter = _add_constant(model, 2**13 + 1)
    upscale = _add_constant(model, 2.0**112)
    downscale = _add_constant(model, 2.0**-112)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.name not in node_names or node.op_type not in ("Conv", "Add", "Mul"):
            continue
        for tensor in (weights[name] for name in node.input if name in weights):
            with np.errstate(over="ignore"):
                rounded_weights = numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(rounded_weights, tensor.name))
        output = node.output[0]
        exact, product, difference, rounded, upscaled = (f"{output}/{index}" for index in range(5))
        node.output[0] = exact
        nodes += [
            # Veltkamp splitting keeps the high 11 bits.
            helper.make_node("Mul", [exact, splitter], [product]),
            helper.make_node("Sub", [product, exact], [difference]),
            helper.make_node("Sub", [product, difference], [rounded]),
            # Scaled by this power of two, FP32 overflows exactly where FP16 would.
            helper.make_node("Mul", [rounded, upscale], [upscaled]),
            helper.make_node("Mul", [upscaled, downscale], [output]),
        ]
    _replace_nodes(model, nodes)


def emulate_int8(model, batches):
    """Quantize each convolution's input to 255 levels, up to its maximum absolute value over `batches`."""
    input_names = list(dict.fromkeys(node.input[0] for node in model.graph.node if node.op_type == "Conv"))
    instrumented = onnx.load_model_from_string(model.SerializeToString())
    instrumented.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in input_names
    )
    session = create_session(instrumented.SerializeToString())
    batch_maxima = [[abs(values).max() for values in session.run(input_names, {"images": batch})] for batch in batches]
    max_by_name = dict(zip(input_names, np.max(batch_maxima, 0)))
    zero_point = _add_constant(model, 0, np.int8)
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Conv":
            scale = _add_constant(model, max(max_by_name[node.input[0]], 1e-6) / 127)
            nodes.append(helper.make_node("QuantizeLinear", [node.input[0], scale, zero_point], [f"{scale}/q"]))
            nodes.append(helper.make_node("DequantizeLinear", [f"{scale}/q", scale, zero_point], [f"{scale}/dq"]))
            node.input[0] = f"{scale}/dq"
        nodes.append(node)
    _replace_nodes(model, nodes)
