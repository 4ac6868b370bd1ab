"""Backward compatibility with model files from the released version."""

import json

import pytest

from edgeyolo_core.model_file.format import ModelFile
from fixtures.released import EXPECTED, assert_recorded_detections, extract_file


@pytest.mark.parametrize(
    ("precision", "box_tolerance_px", "score_tolerance"),
    # Backends differ in where they round FP16 and INT8 intermediate values.
    [("fp32", 0.05, 0.001), ("fp16", 0.1, 0.005), ("int8", 1.0, 0.03)],
)
def test_released_model_file_gives_recorded_detections(
    tmp_path, cpu_backend, precision, box_tolerance_px, score_tolerance
):
    path = extract_file(f"{precision}.onnx", tmp_path)
    model = ModelFile.read(path)
    assert (model.precision, model.fixed_batch, model.fixed_wh) == (precision, None, None)
    metadata = json.loads(model.info.to_json())
    assert {key: metadata[key] for key in EXPECTED["model_info"]} == EXPECTED["model_info"]
    assert_recorded_detections(path, precision, cpu_backend, box_tolerance_px, score_tolerance)
