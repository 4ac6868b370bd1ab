"""The contract of every network: it fuses, exports and builds. Small networks and variants have further checks."""

import math

import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core import Detector
from edgeyolo_core.backends.output_comparison import create_validation_images
from edgeyolo_core.backends.tensorrt.engine_builder import build_engine
from edgeyolo_core.backends.tensorrt.fp16 import convert_convolutions_to_fp16
from edgeyolo_core.export.dla_lint import lint_for_dla
from edgeyolo_core.export.from_torch import convert_network
from edgeyolo_core.export.lint import lint_for_tensorrt
from edgeyolo_core.export.quantization import Quantizer
from edgeyolo_core.export.verification import create_probe_images, describe_mismatch
from edgeyolo_core.model_file.format import set_dimensions
from edgeyolo_core.models.families.registry import NETWORKS
from fixtures.candidates import sort_candidates
from fixtures.networks import create_randomized_network, to_nchw_tensor
from fixtures.nvidia import count_quantize_layers, import_tensorrt_rtx, use_fake_tensorrt

VARIANTS = {
    "linear": ("edgeyolo_nano_slim", {"shuffle": "linear", "sam": True, "weighted_residuals": True}),
    "se": ("yolov7_tiny", {"attention": "se", "rep_chains": True}),
    "cbam": ("yolov4_tiny", {"attention": "cbam", "neck": "slim"}),
    "coordinate": ("ppyoloe_s", {"attention": "coordinate", "neck": "slim"}),
}
SMALL_NETWORKS = {"edgeyolo_tiny", "edgeyolo_nano_slim", "yolov7_tiny", "ppyoloe_s", "yolov4_tiny", "yolox_nano"}
DLA_COMPATIBLE_CASES = {"yolov4_tiny", "linear"}
DLA_COMPATIBLE_CASES |= {
    name for name in NETWORKS if name.startswith(("edgeyolo", "yolov7", "yolox")) and not name.endswith("slim")
}


@pytest.mark.parametrize("case", [*NETWORKS, *VARIANTS])
def test_network_fuses_exports_and_builds_engine(case, tmp_path, monkeypatch):
    name, variant = VARIANTS.get(case, (case, {}))
    network = create_randomized_network(name, **variant)
    images = create_probe_images(1, (128, 192))
    info = network.spec.create_model_info(("a", "b", "c"), (128, 64), name)
    # The export itself compares ONNX Runtime with the unfused network, at two input sizes and batch sizes.
    model = convert_network(network, info)
    assert (info.stride, info.nms_kind) == (64 if "e6e" in name else 32, "diou" if "yolov4" in name else "iou")

    with torch.no_grad():
        predictions = network.predict(to_nchw_tensor(images))
        torch.testing.assert_close(
            network.fuse().fuse().predict(to_nchw_tensor(images)), predictions, rtol=1e-3, atol=1e-3
        )
    assert (predictions[0, :, 4] * predictions[0, :, 5]).std() > 0.003
    assert [key for key in network.state_dict() if "norm" in key or key.endswith(("shift", "scale", "weights"))] == []
    del network

    # These networks contain every operator of the larger ones.
    if case in (*SMALL_NETWORKS, "yolov4") or variant:
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        with Detector(tmp_path / "m.onnx", backend="openvino") as detector:
            candidates = sort_candidates(detector.backend.infer(images)[0])
            assert describe_mismatch(candidates, predictions[0].numpy()) == ""

    set_dimensions(model.graph.input[0], (1, 192, 320, 3))
    set_dimensions(model.graph.output[0], (1, info.candidates, 6))
    assert lint_for_tensorrt(model) == []
    assert (lint_for_dla(model) == []) == (case in DLA_COMPATIBLE_CASES)
    weight_count = sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
    assert len(build_engine(import_tensorrt_rtx(), model, "fp16").engine) > weight_count
    if case in SMALL_NETWORKS or variant:
        assert_other_precisions_build(model, monkeypatch)


def assert_other_precisions_build(model, monkeypatch):
    assert lint_for_tensorrt(convert_convolutions_to_fp16(model)) == []
    for version in ("8.5.2.2", "11.4.0"):
        # The fake TensorRT rejects an engine whose decoding is not FP32.
        with use_fake_tensorrt(monkeypatch, version) as (trt, _):
            assert build_engine(trt, model, "fp16").engine
    quantizer = Quantizer(model, create_validation_images((320, 192))[:1, None])
    int8_model = quantizer.build_model(quantizer.quantizable_convolutions)
    assert lint_for_tensorrt(int8_model) == []
    assert count_quantize_layers(int8_model) > len(quantizer.quantizable_convolutions) > 20
