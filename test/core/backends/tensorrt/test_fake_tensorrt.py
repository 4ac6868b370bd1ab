"""The fake TensorRT and pycuda must detect the misuse that other tests rely on them to detect."""

import numpy as np
import onnx
import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends.tensorrt import engine_builder, fp16
from edgeyolo_core.backends.tensorrt.cuda_context import CudaContext
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.graph_partition import find_convolutional_subgraph
from fixtures.spot_model import create_spot_image


def test_fake_lacks_names_removed_from_its_version(fake_gpu):
    is_tensorrt_8 = fake_gpu.trt.__version__.startswith("8")
    assert hasattr(fake_gpu.trt.BuilderFlag, "FP16") == is_tensorrt_8
    assert hasattr(fake_gpu.trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH") == is_tensorrt_8
    assert hasattr(fake_gpu.trt.ILayer, "precision") == is_tensorrt_8
    with pytest.raises(AttributeError):
        fake_gpu.trt.IBuilderConfig().max_workspace_size = 1


def test_fake_rejects_decoding_in_fp16(fake_gpu, spot_model, monkeypatch):
    model = ModelFile.read(spot_model).to_onnx((1, 64, 64, 3))
    first_decoding_index = [node.op_type for node in model.graph.node].index("Shape") - 2

    def find_subgraph_with_one_decoding_layer(operations):
        return find_convolutional_subgraph(operations) | set(range(first_decoding_index + 1))

    monkeypatch.setattr(fp16, "find_convolutional_subgraph", find_subgraph_with_one_decoding_layer)
    with pytest.raises(UserError, match=r"Decoding layer Slice_\d+ would run in FP16"):
        engine_builder.build_engine(fake_gpu.trt, model, "fp16")


def test_fake_rejects_dynamic_input_shape(fake_gpu, spot_model):
    with pytest.raises(UserError, match="no optimization profile"):
        engine_builder.build_engine(fake_gpu.trt, onnx.load(str(spot_model)), "fp32")


def test_fake_rejects_unbound_tensor(fake_gpu, spot_model, monkeypatch):
    set_tensor_address = fake_gpu.trt.IExecutionContext.set_tensor_address

    def bind_only_input(self, name, address):
        return set_tensor_address(self, name, address) if name == "images" else True

    monkeypatch.setattr(fake_gpu.trt.IExecutionContext, "set_tensor_address", bind_only_input)
    with Detector(spot_model) as detector, pytest.raises(UserError, match="not set for tensor candidates"):
        detector(create_spot_image())


def test_fake_returns_nan_for_read_before_synchronization(fake_gpu, spot_model, monkeypatch):
    monkeypatch.setattr(fake_gpu.cuda.Event, "synchronize", lambda _: None)
    with Detector(spot_model) as detector:
        assert np.isnan(detector.backend.infer(create_spot_image((64, 64))[None])).all()


def test_fake_rejects_call_without_current_context(fake_gpu, spot_model, monkeypatch):
    with Detector(spot_model) as detector, monkeypatch.context() as patch:
        detector(create_spot_image())
        patch.setattr(CudaContext, "__enter__", lambda _: None)
        patch.setattr(CudaContext, "__exit__", lambda *_: None)
        with pytest.raises(UserError, match="cuGraphLaunch returned 201"):
            detector(create_spot_image())
