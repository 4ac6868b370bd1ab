"""The engine builder on NVIDIA's real parser and builder. test/core/models applies them to the trainable networks."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.backends.output_comparison import create_validation_images
from edgeyolo_core.backends.tensorrt.bindings import get_tensorrt_logger
from edgeyolo_core.backends.tensorrt.engine_builder import build_engine
from edgeyolo_core.backends.tensorrt.fp16 import constrain_decoding_to_fp32
from edgeyolo_core.export.dla_lint import lint_for_dla
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.intermediate_outputs import remove_top_k
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from fixtures.nvidia import count_quantize_layers, import_tensorrt_rtx, use_fake_tensorrt


@pytest.mark.parametrize("shape", [(1, 256, 416, 3), (2, 64, 32, 3)])
def test_yolox_engine_is_smaller_in_fp16_than_in_fp32(yolox_nano, shape):
    model = remove_top_k(ModelFile.read(yolox_nano).to_onnx(shape))
    fp16_bytes, fp32_bytes = (
        len(build_engine(import_tensorrt_rtx(), model, precision).engine) for precision in ("fp16", "fp32")
    )
    assert 1e6 < fp16_bytes < 0.8 * fp32_bytes


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_build_engine_accepts_starter(precision):
    model = remove_top_k(ModelFile.read(STARTER_FILE).to_onnx((1, 256, 416, 3)))
    assert len(build_engine(import_tensorrt_rtx(), model, precision).engine) > 1e6


def test_int8_starter_parses_and_starter_passes_dla_lint():
    model = ModelFile.read(STARTER_FILE).to_onnx((1, 256, 416, 3))
    quantizer = Quantizer(model, create_validation_images((416, 256))[:1, None])
    assert count_quantize_layers(quantizer.build_model(quantizer.quantizable_convolutions)) > 92
    assert lint_for_dla(model) == []


def test_build_engine_accepts_fixed_size_model_with_own_decoding(fixed_size_model):
    assert build_engine(
        import_tensorrt_rtx(), ModelFile.read(fixed_size_model).to_onnx((1, 416, 416, 3)), "fp16"
    ).engine


def test_build_engine_reports_builder_error_message(spot_model):
    model = ModelFile.read(spot_model).to_onnx((1, 640, 640, 3))
    top_k = next(node for node in model.graph.node if node.op_type == "TopK")
    k_tensor = next(tensor for tensor in model.graph.initializer if tensor.name == top_k.input[1])
    k_tensor.CopyFrom(onnx.numpy_helper.from_array(np.array([5000]), k_tensor.name))
    with pytest.raises(UserError, match=r"could not build an engine.*K exceeds the maximum"):
        build_engine(import_tensorrt_rtx(), model, "fp32")


def test_build_engine_reports_parser_error_message(spot_model):
    model = ModelFile.read(spot_model).to_onnx((1, 64, 64, 3))
    model.graph.node[-1].op_type = "UnknownOperator"
    with pytest.raises(UserError, match=r"(?s)cannot parse the model.*UnknownOperator"):
        build_engine(import_tensorrt_rtx(), model, "fp32")


def test_constrain_decoding_to_fp32_selects_only_decoding_layers_of_real_network(yolox_nano):
    """TensorRT-RTX has no layer precision, so a wrapper records the constraints instead."""
    trt = import_tensorrt_rtx()
    builder = trt.Builder(get_tensorrt_logger(trt))
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, get_tensorrt_logger(trt))
    assert parser.parse(ModelFile.read(yolox_nano).to_onnx((1, 256, 416, 3)).SerializeToString())

    class RecordingLayer:
        precision = None

        def __init__(self, layer):
            self.layer = layer
            self.constrained_outputs = []

        def __getattr__(self, name):
            return getattr(self.layer, name)

        def set_output_type(self, index, dtype):
            self.constrained_outputs.append(index)

    layers = [RecordingLayer(network.get_layer(index)) for index in range(network.num_layers)]
    constrain_decoding_to_fp32(trt, SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__))
    constrained_layers = [layer for layer in layers if layer.precision == trt.float32]
    layer_types = {layer.type.name for layer in constrained_layers}
    assert {"UNARY", "ELEMENTWISE", "REDUCE", "TOPK", "GATHER"} <= layer_types
    assert not layer_types & {"CONVOLUTION", "POOLING", "RESIZE", "SHAPE"}
    assert all(layer.constrained_outputs == [0] for layer in constrained_layers)
    # Of YOLOX's 110 sigmoids, only the head's last six are decoding.
    assert sum(layer.type.name == "ACTIVATION" for layer in constrained_layers) == 6


def test_fake_tensorrt_has_only_names_of_real_bindings(monkeypatch):
    real = import_tensorrt_rtx()
    with use_fake_tensorrt(monkeypatch, "11.4.0") as (fake, _):
        classes = {name: item for name, item in vars(fake).items() if isinstance(item, type) and name[0] != "_"}
        fake_classes = {name: item for name, item in classes.items() if item.__module__.partition(".")[0] == "tensorrt"}
        assert len(fake_classes) > 12
        for name, item in fake_classes.items():
            members = [member for member in getattr(item, "__members__", vars(item)) if not member.startswith("_")]
            assert [member for member in members if not hasattr(getattr(real, name), member)] == []
