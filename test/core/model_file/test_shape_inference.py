import onnx

from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_file.shape_inference import infer_value_info
from edgeyolo_core.model_zoo.registry import STARTER_FILE


def test_infer_value_info_equals_inference_with_weights():
    model = ModelFile.read(STARTER_FILE).to_onnx((1, 96, 160, 3))
    expected = list(onnx.shape_inference.infer_shapes(model).graph.value_info)
    assert len(expected) > 100
    assert infer_value_info(model) == expected
