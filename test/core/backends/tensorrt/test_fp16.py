import cv2
import numpy as np
import onnx
import pytest

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.backends.tensorrt.fp16 import convert_convolutions_to_fp16
from edgeyolo_core.model_file.format import ModelFile
from fixtures.spot_model import RED, create_spot_image


def test_conversion_makes_convolutions_fp16_and_keeps_decoding_fp32(yolox_nano):
    model = convert_convolutions_to_fp16(ModelFile.read(yolox_nano).to_onnx((1, 320, 416, 3)))
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    types_by_name = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}

    def collect_output_types(*operators):
        return {types_by_name[node.output[0]] for node in graph.node if node.op_type in operators}

    assert collect_output_types("Conv", "Resize", "MaxPool") == {onnx.TensorProto.FLOAT16}
    assert collect_output_types("Exp", "ReduceMax", "Pad", "TopK") == {onnx.TensorProto.FLOAT}


def test_fp16_graph_matches_fp32_detections(yolox_nano, shared_directory):
    images = cv2.resize(cv2.imread(str(shared_directory / "data/tud-campus/img1/000001.jpg")), (416, 320))[None]
    model = ModelFile.read(yolox_nano).to_onnx(images.shape)
    expected, actual = (
        load_graph(graph, "nano")(images)[0, :20] for graph in (model, convert_convolutions_to_fp16(model))
    )
    assert expected[-1, 4] > 0.5
    assert actual[:, 4] == pytest.approx(expected[:, 4], abs=0.01)
    assert np.abs(actual[:5, None, :4] - expected[:, :4]).max(2).min(1).max() < 0.5


def test_fp16_graph_keeps_box_precision_at_large_coordinates(spot_model):
    # Between 2048 and 4096, FP16 represents only even integers, and both edges of this box are odd.
    images = create_spot_image((32, 4096), [(1, 500, RED)])[None]
    model = convert_convolutions_to_fp16(ModelFile.read(spot_model).to_onnx(images.shape))
    assert load_graph(model, "spot")(images)[0, 0, [1, 3]] == pytest.approx([3979, 4029], abs=0.05)
