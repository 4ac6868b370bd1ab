import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core.export.lint import lint_for_tensorrt
from edgeyolo_core.model_file.format import ModelFile

CONSTANTS = {
    "k": np.array([10]),
    "large_k": np.array([5000]),
    "scales": np.float32([1, 1, 2, 2]),
    "one": np.float32(1),
    "float_zero": np.float32(0),
    "zero": np.int8(0),
    "zeros": np.int8([0] * 4),
    "three": np.int8(3),
    "int32_zero": np.int32(0),
}
INPUTS = {"bytes": TensorProto.UINT8, "x": TensorProto.FLOAT, "integers": TensorProto.INT64}


def create_single_node_model(operator, inputs, opset=13, ir_version=7, **attributes):
    outputs = ["y", "indices"] if operator == "TopK" else ["y"]
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, outputs, **attributes)],
        "graph",
        [helper.make_tensor_value_info(name, element_type, None) for name, element_type in INPUTS.items()],
        [],
        [numpy_helper.from_array(np.array(value), name) for name, value in CONSTANTS.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (create_single_node_model("Relu", ["x"], opset=18), "opset  18"),
        (create_single_node_model("Relu", ["x"], ir_version=10), "IR version 10"),
        (create_single_node_model("Mish", ["x"]), "not a supported operator"),
        (create_single_node_model("Transpose", ["bytes"]), "has a uint8 input"),
        (create_single_node_model("Cast", ["bytes"], to=TensorProto.INT32), "has a uint8 input"),
        (create_single_node_model("TopK", ["x", "large_k"]), "K above 3840"),
        (create_single_node_model("TopK", ["x", "integers"]), "to be an initializer"),
        (create_single_node_model("TopK", ["integers", "k"]), "floating-point"),
        (create_single_node_model("Resize", ["x", "", "scales"], mode="cubic"), "nearest or linear"),
        (
            create_single_node_model(
                "Resize", ["x", "", "scales"], coordinate_transformation_mode="tf_crop_and_resize"
            ),
            "coordinate",
        ),
        (create_single_node_model("ArgMax", ["integers"]), "floating-point"),
        (create_single_node_model("ReduceMax", ["integers"]), "floating-point"),
        (create_single_node_model("ReduceMean", ["integers"]), "floating-point"),
        (create_single_node_model("Slice", ["x", "k", "k", "integers"]), "input 3 to be an initializer"),
        (create_single_node_model("Squeeze", ["x", "integers"]), "input 1 to be an initializer"),
        (create_single_node_model("Unsqueeze", ["x", "integers"]), "input 1 to be an initializer"),
        (create_single_node_model("QuantizeLinear", ["x", "one"]), "needs a scale and a zero point"),
        (create_single_node_model("QuantizeLinear", ["x", "x", "zero"]), "both initializers"),
        (create_single_node_model("QuantizeLinear", ["x", "one", "three"]), "zero point of int8 0"),
        (create_single_node_model("QuantizeLinear", ["x", "one", "int32_zero"]), "zero point of int8 0"),
        (create_single_node_model("QuantizeLinear", ["x", "float_zero", "zero"]), "positive scales"),
        (create_single_node_model("QuantizeLinear", ["x", "scales", "zeros"]), "only weights support"),
        (create_single_node_model("DequantizeLinear", ["zeros", "one", "zero"]), "integer weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lint_for_tensorrt_reports_each_violation(model, problem):
    (message,) = lint_for_tensorrt(model)
    assert problem in message


def test_lint_for_tensorrt_accepts_exported_models(yolox_nano, fixed_size_model):
    assert [lint_for_tensorrt(ModelFile.read(path).to_onnx(None)) for path in (yolox_nano, fixed_size_model)] == [
        [],
        [],
    ]
