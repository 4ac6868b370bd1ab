"""Conversion of official checkpoints. These tests need no torch, so they also run on the robot's Python."""

import os
import subprocess
import sys

import numpy as np
import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.backends.registry import list_installed_backends
from edgeyolo_core.export import from_official
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.export.dla_lint import lint_for_dla
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import get_cached_model_path
from fixtures import parity
from fixtures.paths import ROOT
from fixtures.torch_files import write_torch_file

SMALLEST_NETWORK = "edgeyolo_tiny_lrelu"
CPU_BACKEND = "onnxruntime" if "onnxruntime" in list_installed_backends() else "openvino"

pytestmark = pytest.mark.usefixtures("shared_directory")


@pytest.fixture
def convert_content(tmp_path):
    def convert_content(content, size_wh=(96, 64), **options):
        convert_model(write_torch_file(tmp_path / "c.pth", content), tmp_path / "m.onnx", size_wh=size_wh, **options)
        return tmp_path / "m.onnx"

    return convert_content


def assert_matches_reference(path, name, class_count=80, backend=CPU_BACKEND):
    """Assert that the candidates match the reference cells one to one within tolerance."""
    reference = parity.load_reference(name)
    images = reference["input"].transpose(0, 2, 3, 1)
    cells = reference["output"][0, :, : 5 + class_count]
    with Detector(path, backend=backend) as detector:
        rows = detector.backend.infer(np.ascontiguousarray(np.concatenate([255 - images, images])))[1]
    boxes = np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]])
    cell_indices = np.abs(boxes[:, None] - cells[None, :, :4]).max(2).argmin(1)
    assert sorted(cell_indices) == list(range(len(cells)))
    cells = cells[cell_indices]
    assert parity.compute_max_error(boxes, cells[:, :4]) <= 1
    # A product of two probabilities, each with a tolerance of 0.0002.
    assert rows[:, 4] == pytest.approx(cells[:, 4] * cells[:, 5:].max(1), abs=0.0004)
    assert cells[np.arange(len(cells)), 5 + rows[:, 5].astype(int)] == pytest.approx(cells[:, 5:].max(1), abs=0.0002)


def create_content_with_classes(class_count, class_names):
    content = parity.create_content(SMALLEST_NETWORK, class_names=class_names)
    for key, tensor in content["model"].items():
        if "cls_preds" in key or ".im." in key:
            content["model"][key] = tensor[:class_count] if "cls_preds" in key else tensor[:, : 5 + class_count]
    return content


@pytest.mark.parametrize("name", parity.NETWORK_NAMES)
def test_model_file_matches_official_outputs(convert_content, name):
    path = convert_content(parity.create_content(name))
    assert_matches_reference(path, name)
    model = ModelFile.read(path)
    assert (model.info.origin, model.fixed_batch, model.fixed_wh) == (f"{name} from c.pth", None, None)
    assert lint_for_dla(model.to_onnx((1, 384, 640, 3))) == []


def test_convert_reads_class_names_from_checkpoint(convert_content, cpu_backend):
    class_names = ["cône", *"bcdefghij"]
    path = convert_content(create_content_with_classes(10, class_names))
    assert ModelFile.read(path).info.classes == tuple(class_names)
    assert_matches_reference(path, SMALLEST_NETWORK, 10, cpu_backend)


def test_convert_prefers_classes_argument_to_checkpoint_names(convert_content):
    path = convert_content(create_content_with_classes(1, ["stale", "names"]), classes=("cone",))
    assert ModelFile.read(path).info.classes == ("cone",)
    assert_matches_reference(path, SMALLEST_NETWORK, 1)


@pytest.mark.parametrize(("class_names", "message"), [(None, "does not name them"), (["a"], "1 names were found")])
def test_convert_rejects_class_names_that_do_not_match_head(convert_content, class_names, message):
    with pytest.raises(UserError, match=f"predicts 3 classes, but {message}.*--classes"):
        convert_content(create_content_with_classes(3, class_names))


def test_fp16_tensors_are_fused_in_fp32(convert_content):
    content = parity.create_content(SMALLEST_NETWORK)
    content["model"] = {key: tensor.astype(np.float16) for key, tensor in content["model"].items()}
    from_fp16 = convert_content(content).read_bytes()
    content["model"] = {key: tensor.astype(np.float32) for key, tensor in content["model"].items()}
    assert from_fp16 == convert_content(content).read_bytes()


def test_pixel_range_is_folded_into_the_first_layer(convert_content):
    content = parity.create_content(SMALLEST_NETWORK, pixel_range=1)
    for branch in ("rbr_dense", "rbr_1x1"):
        content["model"][f"model.0.{branch}.0.weight"] *= 255
    assert_matches_reference(convert_content(content), SMALLEST_NETWORK)


def test_convert_rejects_size_that_is_not_a_multiple_of_the_stride(convert_content):
    with pytest.raises(UserError, match="multiples of 32"):
        convert_content(parity.create_content(SMALLEST_NETWORK), size_wh=(100, 64))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.2.bn.bias", np.zeros(1), r"model.2.bn.bias is \(1,\) instead of \(32,\)"),
        ("model.2.bn.bias", np.full(32, 1e300), "model.2.bn.bias is not finite"),
        ("model.2.bn.running_var", np.full(32, -1.0), "Nothing was written"),
    ],
)
def test_convert_writes_no_file_for_invalid_tensor(convert_content, tmp_path, key, value, message):
    content = parity.create_content(SMALLEST_NETWORK)
    content["model"][key] = value
    with pytest.raises(UserError, match=message):
        convert_content(content)
    assert not (tmp_path / "m.onnx").exists()


def test_convert_fails_verification_after_incorrect_fusion(convert_content, monkeypatch):
    fuse_weights = from_official.fuse_weights
    key = "head.levels.0.predictor.shift"
    monkeypatch.setattr(
        from_official, "fuse_weights", lambda name, weights: fuse_weights(name, {**weights, key: 0 * weights[key]})
    )
    with pytest.raises(UserError, match="differs from its source"):
        convert_content(parity.create_content(SMALLEST_NETWORK))


def test_official_name_converts_without_torch_in_under_1_gb(mirror_server, tmp_path, monkeypatch):
    source = write_torch_file(tmp_path / "c.pth", parity.create_content("edgeyolo_tiny"))
    mirror_server.files["/edgeyolo_tiny_coco.pth"] = source.read_bytes()
    # On PYTHONPATH, this module shadows any installed torch, in the conversion's child process too.
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    program = (
        "import resource; from edgeyolo_core.model_zoo.registry import resolve_model_path\n"
        "resolve_model_path('edgeyolo-tiny-coco')\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak_kib = int(subprocess.check_output([sys.executable, "-c", program]))
    assert peak_kib * 1024 < 10**9
    assert ModelFile.read(get_cached_model_path("edgeyolo-tiny-coco")).info.default_wh == (640, 640)
    assert_matches_reference("edgeyolo-tiny-coco", "edgeyolo_tiny")
    assert mirror_server.requests == ["/edgeyolo_tiny_coco.pth"]
