"""Pretrained YOLOX weights: from a model file, from an official checkpoint, and in a training run."""

import copy
import re

import cv2
import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional

from edgeyolo_core import UserError
from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.backends.tensorrt.fp16 import convert_convolutions_to_fp16
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.export.verification import create_probe_images
from edgeyolo_core.export.yolox_recovery import recover_yolox_checkpoint
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import get_cached_model_path
from edgeyolo_core.models.checkpoints.native import load_checkpoint
from edgeyolo_core.models.checkpoints.yolox_official import convert_focus_kernel
from edgeyolo_core.training.batch_norm_calibration import calibrate_batch_norms, find_uncalibrated_blocks
from edgeyolo_core.training.initialization import create_initial_model
from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.run import train_model
from edgeyolo_core.training.teacher_model import load_teacher_model
from fixtures.datasets import write_shapes_dataset
from fixtures.networks import create_randomized_network, to_nchw_tensor
from fixtures.runs import SMALL_RECIPE

NECK_NAMES = {
    "reducers": ("lateral_conv0", "reduce_conv1"),
    "tops": ("C3_p4", "C3_p3"),
    "downs": ("bu_conv2", "bu_conv1"),
    "bottoms": ("C3_n3", "C3_n4"),
}
CHILD_NAMES = {"entry": "conv1", "bypass": "conv2", "mix": "conv3", "chain": "m", "norm": "bn"}
HEAD_NAMES = {"stem": "stems", "class_branch": "cls_convs", "box_branch": "reg_convs"}
HEAD_NAMES |= {"classes": "cls_preds", "box": "reg_preds", "objectness": "obj_preds"}


@pytest.fixture
def cached_yolox_nano(yolox_nano, cache_directory):
    path = get_cached_model_path("yolox-nano")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(yolox_nano.read_bytes())


def convert_to_official_key(key, is_separable):
    """Return the name that the modules in Megvii's yolox/models give to our `key`."""
    if is_separable:
        key = re.sub(
            r"(stages\.\d\.0|downs\.\d|_branch\.\d|chain\.\d(?:\.branch)?\.1)\.(\d)\.",
            lambda match: f"{match[1]}.{'dp'[int(match[2])]}conv.",
            key,
        )
    key = re.sub(r"(chain\.\d)(?:\.branch)?\.(\d)", lambda match: f"{match[1]}.conv{int(match[2]) + 1}", key)
    key = key.replace("stages.3.1.0", "stages.3.1.conv1").replace("stages.3.1.2", "stages.3.1.conv2")
    part, group, index, *names = (CHILD_NAMES.get(name, name) for name in key.replace(".predictor", "").split("."))
    if part == "head":
        return ".".join(["head", HEAD_NAMES[names[0]], index, *names[1:]])
    if part == "neck":
        return ".".join(["backbone", NECK_NAMES[group][int(index)], *names])
    return ".".join(["backbone.backbone", "stem.conv" if group == "stem" else f"dark{int(index) + 2}", *names])


def apply_focus_slices(x):
    return torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1)


def create_official_weights(network):
    is_separable = network.spec.head.is_separable
    weights = {convert_to_official_key(key, is_separable): value for key, value in network.state_dict().items()}
    key = "backbone.backbone.stem.conv.conv.weight"
    return {**weights, key: apply_focus_slices(weights[key])}


def test_focus_kernel_equals_slices_and_3x3_convolution():
    images, kernel = torch.randn(1, 3, 8, 12), torch.randn(4, 12, 3, 3)
    expected = functional.conv2d(apply_focus_slices(images), kernel, padding=1)
    actual = functional.conv2d(images, convert_focus_kernel(kernel), stride=2, padding=2)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_yolox_name_loads_outputs_of_official_onnx_file_for_matching_classes(shared_directory, cached_yolox_nano):
    image = cv2.resize(cv2.imread(str(min((shared_directory / "data/tud-campus").rglob("*.jpg")))), (416, 416))
    images = to_nchw_tensor(image[None])
    source = onnx.load(shared_directory / "data/models/yolox_nano/yolox_nano.onnx")
    expected = load_graph(source, "source")(images.numpy())[0]
    initial = create_initial_model(Recipe(model="yolox-nano"), ("Car", "cone", "person"))
    (prediction,) = initial.network(images)
    assert (initial.name, initial.size_wh, initial.is_pretrained) == ("yolox_nano", (416, 416), True)
    assert (expected[:, 4] * expected[:, 5]).max() > 0.7
    np.testing.assert_allclose(prediction.raw_boxes[0], expected[:, :4], atol=1e-3)
    np.testing.assert_allclose(prediction.to_tensor()[0][:, [4, 5, 7]], expected[:, [4, 7, 5]], atol=1e-3)


@torch.no_grad()
def test_calibration_preserves_function_in_eval_and_training_mode(yolox_nano):
    network = recover_yolox_checkpoint(yolox_nano).network
    images = to_nchw_tensor(create_probe_images(4, (128, 128)))
    expected = network(images)[0].raw_boxes
    blocks = find_uncalibrated_blocks(network.train())
    assert len(blocks) == 104
    assert (copy.deepcopy(network)(images)[0].raw_boxes - expected).abs().max() > 1
    calibrate_batch_norms(network, blocks, images.chunk(2))
    assert find_uncalibrated_blocks(network) == []
    torch.testing.assert_close(copy.deepcopy(network).eval()(images)[0].raw_boxes, expected, rtol=0, atol=2e-3)
    torch.testing.assert_close(network(images)[0].raw_boxes, expected, rtol=0, atol=2e-3)


def test_calibration_skips_untrained_layers():
    assert find_uncalibrated_blocks(create_initial_model(Recipe(model="yolox-nano-scratch"), ("a",)).network) == []


def test_run_from_model_file_exports_model_file_that_can_be_fine_tuned(yolox_nano, tmp_path):
    dataset_path = write_shapes_dataset(tmp_path / "shapes")
    path = train_model(dataset_path, tmp_path / "run", {**SMALL_RECIPE, "model": str(yolox_nano), "epochs": 1})
    trained = load_checkpoint(path.with_suffix(".pt"))
    recovered = recover_yolox_checkpoint(path)
    assert (recovered.name, recovered.classes, recovered.size_wh) == ("yolox_nano", trained.classes, (96, 96))
    images = to_nchw_tensor(create_probe_images(1, (64, 64)))
    torch.testing.assert_close(recovered.network.predict(images), trained.network.predict(images), rtol=1e-3, atol=1e-3)
    # Without calibration, a step would leave the filters at their folded norms, which are far from 1.
    filter_norms = trained.network.neck.reducers[0].conv.weight.flatten(1).norm(dim=1)
    assert (filter_norms - 1).abs().max() < 0.1


@pytest.mark.parametrize("is_name", [True, False])
def test_yolox_teacher_runs_on_training_device(cached_yolox_nano, yolox_nano, is_name):
    teacher = load_teacher_model("yolox-nano" if is_name else str(yolox_nano), torch.device("meta"))
    candidates, *feature_maps = teacher.compute_outputs(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))
    assert (teacher.device.type, candidates.device.type, candidates.shape) == ("meta", "meta", (1, 84, 6))
    assert len(feature_maps) == 6


def test_recovery_rejects_other_activation_and_fp16(yolox_nano, tmp_path):
    model = onnx.load(yolox_nano)
    onnx.save(convert_convolutions_to_fp16(model), tmp_path / "fp16.onnx")
    with pytest.raises(UserError, match="is fp16, which cannot be trained"):
        recover_yolox_checkpoint(tmp_path / "fp16.onnx")
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "HardSigmoid"
    onnx.save(model, tmp_path / "hard_swish.onnx")
    with pytest.raises(UserError, match="has the convolutions of yolox_nano, but computes other outputs"):
        recover_yolox_checkpoint(tmp_path / "hard_swish.onnx")


@pytest.mark.parametrize(
    ("name", "class_count", "first_classes"), [("yolox_nano", 80, ("person",)), ("yolox_tiny", 2, ())]
)
def test_load_checkpoint_reads_official_yolox_weights(name, class_count, first_classes, tmp_path):
    network = create_randomized_network(name, class_count)
    torch.save({"model": create_official_weights(network), "start_epoch": 300}, tmp_path / "yolox.pth")
    checkpoint = load_checkpoint(tmp_path / "yolox.pth")
    assert (checkpoint.name, (checkpoint.classes or ())[:1]) == (name, first_classes)
    torch.testing.assert_close(checkpoint.network.state_dict(), network.state_dict(), rtol=0, atol=0)
    if first_classes:
        convert_model(tmp_path / "yolox.pth", tmp_path / "m.onnx", size_wh=(64, 64))
        assert ModelFile.read(tmp_path / "m.onnx").info.origin == "yolox_nano from yolox.pth"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("backbone.C3_p3.m.1.conv1.conv.weight", torch.zeros(1), "not of an unfused YOLOX-Nano"),
        ("head.obj_preds.0.bias", torch.tensor([torch.nan]), "objectness.bias is not finite"),
        ("backbone.backbone.stem.conv.bn.running_var", torch.ones(16), "not trained on pixels from 0 to 255"),
    ],
)
def test_load_checkpoint_rejects_unsupported_yolox_weights(key, value, message, tmp_path):
    weights = create_official_weights(create_randomized_network("yolox_nano"))
    torch.save({"model": {**weights, key: value}}, tmp_path / "yolox.pth")
    with pytest.raises(UserError, match=message):
        load_checkpoint(tmp_path / "yolox.pth")
