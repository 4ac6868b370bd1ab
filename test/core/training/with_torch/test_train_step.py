import copy
import math
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.datasets.image_cache import ResizedImageCache
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.layers.stages import ElanSpec
from edgeyolo_core.models.network import Network
from edgeyolo_core.training import train_step
from edgeyolo_core.training.data.affine_warp import EMPTY_LABELS
from edgeyolo_core.training.data.batch_loader import BatchLoader, convert_to_targets
from edgeyolo_core.training.distributed import DistributedContext
from edgeyolo_core.training.losses.iou import BoxPairs
from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.train_step import TrainingState
from fixtures.datasets import write_shapes_dataset
from fixtures.heads import CLOSING_PROGRESS, create_network_criterion

CRITERION = create_network_criterion(progress=CLOSING_PROGRESS, late_score_loss="bce")


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    split = read_dataset(write_shapes_dataset(tmp_path_factory.mktemp("shapes"), train=6)).splits["train"]
    return BatchLoader(ResizedImageCache(split, (64, 64)), Recipe(batch=2)).create_batch(0, is_closing=True)


def create_state(name="edgeyolo_nano", is_pretrained=False, **overrides):
    torch.manual_seed(0)
    context = DistributedContext(torch.device("cpu"))
    return TrainingState(Network(NETWORKS[name], 2), Recipe(batch=2, **overrides), context, is_pretrained)


def convert_to_input(batch):
    return batch.pixels.permute(0, 3, 1, 2).float()


def run_step(state, batch):
    """Return the loss terms of one step, and the state dict keys whose tensors it changed."""
    original = copy.deepcopy(state.model.state_dict())
    terms = state.train_step(batch, CRITERION, 0.01)
    return terms, {key for key, tensor in state.model.state_dict().items() if not torch.equal(tensor, original[key])}


@pytest.mark.parametrize(
    "name", ["edgeyolo_tiny", "edgeyolo_nano_slim", "yolov4", "yolov7_tiny", "ppyoloe_s", "narrow_e6e"]
)
def test_train_step_computes_gradient_for_every_parameter(batch, name, monkeypatch):
    """DistributedDataParallel hangs on a parameter without a gradient."""
    e6e = NETWORKS["yolov7_e6e"]
    elan = ElanSpec(8, 8, 16, "CC")
    backbone = replace(e6e.backbone, elans=(elan,) * 5, downsample_channels=(8,) * 5)
    neck = replace(e6e.neck, elans=(elan,) * 4, out_channels=(8,) * 4)
    monkeypatch.setitem(NETWORKS, "narrow_e6e", replace(e6e, backbone=backbone, neck=neck))
    state = create_state(name, optimizer="sgd")
    keys_with_gradient = set()
    for key, parameter in state.model.named_parameters():
        parameter.register_hook(lambda _, key=key: keys_with_gradient.add(key))
    assert state.train_step(batch, create_network_criterion(name), 0.01).sum() > 0
    assert keys_with_gradient == dict(state.model.named_parameters()).keys()


@pytest.mark.parametrize(
    ("name", "step_count", "overrides"),
    [
        ("yolov7_tiny", 50, {}),
        ("yolov4_tiny", 50, {}),
        # Its initial boxes are 16 strides wide, and the loss of a small object is weighted by their low IoU.
        ("ppyoloe_s", 100, {}),
        ("edgeyolo_nano_slim", 50, {"assigner": "task_aligned", "loss": "per_quality"}),
    ],
)
def test_network_family_overfits_single_batch(batch, name, step_count, overrides):
    state = create_state(name)
    for step in range(step_count):
        progress = step / step_count
        state.train_step(batch, create_network_criterion(name, progress, **overrides), 0.002 * (1 - progress))
    with torch.no_grad():
        outputs = state.model.predict(convert_to_input(batch))
    for rows, labels in zip(outputs, batch.labels):
        targets = convert_to_targets(labels)
        top_boxes = rows[(rows[:, 4:5] * rows[:, 5:]).argmax(0)[targets.classes], :4]
        assert BoxPairs(top_boxes, targets.boxes).iou.min() > 0.5


@pytest.mark.parametrize(
    ("freeze", "expected_trained"), [("none", {"stem", "stages"}), ("auto", {"stages"}), ("backbone", set())]
)
def test_frozen_layers_keep_weights_and_statistics(batch, freeze, expected_trained):
    _, changed_keys = run_step(create_state(is_pretrained=True, freeze=freeze), batch)
    assert {key.split(".")[1] for key in changed_keys if key.startswith("backbone.")} == expected_trained
    assert "neck.pool.mix.conv.weight" in changed_keys


def test_gradients_have_strides_of_their_parameters(batch):
    # Otherwise DistributedDataParallel warns about its bucket views.
    network = create_state().model
    network.predict(convert_to_input(batch)).sum().backward()
    assert [name for name, item in network.named_parameters() if item.grad.stride() != item.stride()] == []


def test_train_step_is_finite_for_batch_without_objects(batch):
    terms, changed_keys = run_step(create_state(), batch._replace(labels=[EMPTY_LABELS] * 2))
    assert terms.tolist() == [0, pytest.approx(2 * 84 * 0.01, rel=0.3), 0, 0, 0]
    assert changed_keys


def test_train_step_with_nan_loss_leaves_state_unchanged(batch):
    state = create_state()
    hook = state.model.backbone.stem.register_forward_hook(lambda _, __, output: output * math.nan)
    assert run_step(state, batch) == (None, set())
    assert state.update_count == 0
    assert not state.optimizer.state
    hook.remove()
    assert torch.equal(state.train_step(batch, CRITERION, 0.01), create_state().train_step(batch, CRITERION, 0.01))


def test_ema_decay_follows_exponential_ramp(batch):
    state = create_state(ema_decay=0.9998, ema_ramp=2)
    key = "neck.pool.mix.norm.running_mean"
    state.train_step(batch, CRITERION, 0.01)
    expected = state.model.state_dict()[key] * (1 - 0.9998 * (1 - math.exp(-0.5)))
    assert state.ema_model.state_dict()[key].tolist() == pytest.approx(expected.tolist(), rel=1e-5)


def test_gradient_accumulation_equals_full_batch_step(batch):
    head_weights = []
    for accumulate in (1, 2):
        state = create_state(optimizer="sgd", accumulate=accumulate, clip=0)
        # In training mode, batch normalization statistics would depend on the micro-batch size.
        state.model.eval()
        state.train_step(batch._replace(labels=[batch.labels[0], EMPTY_LABELS]), CRITERION, 0.1)
        head_weights.append(torch.cat([parameter.detach().flatten() for parameter in state.model.head.parameters()]))
    torch.testing.assert_close(*head_weights)


@pytest.mark.parametrize("regularization", [{"drop_block": 0.3}, {"cmbn": True}, {"adversarial": 1}])
def test_regularization_changes_loss_but_not_ema_inference(batch, regularization):
    baseline = create_state(accumulate=2)
    regularized = create_state(accumulate=2, **regularization)
    baseline_terms = baseline.train_step(batch, CRITERION, 0)
    assert not torch.allclose(baseline_terms, regularized.train_step(batch, CRITERION, 0), rtol=1e-3)
    regularized.ema_model.load_state_dict(baseline.ema_model.state_dict())
    images = convert_to_input(batch)
    assert torch.equal(regularized.ema_model.predict(images), baseline.ema_model.predict(images))


def test_weight_decay_applies_only_to_convolution_kernels():
    state = create_state()
    decayed_ids = {
        id(parameter)
        for group in state.optimizer.param_groups
        if group["weight_decay"]
        for parameter in group["params"]
    }
    assert decayed_ids == {id(module.weight) for module in state.model.modules() if isinstance(module, torch.nn.Conv2d)}


def measure_bias_update(state, batch):
    state.model.eval()
    bias = state.model.head.levels[0].predictor.objectness.bias
    original = bias.item()
    state.train_step(batch, CRITERION, 0.1)
    return bias.item() - original


def create_state_with_autocast(monkeypatch, dtype):
    monkeypatch.setattr(train_step, "select_autocast_dtype", lambda _: dtype)
    return create_state(optimizer="sgd", clip=0, freeze="backbone")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_matches_fp32_step_and_decodes_in_fp32(batch, monkeypatch, dtype):
    fp32_update = measure_bias_update(create_state_with_autocast(monkeypatch, None), batch)
    state = create_state_with_autocast(monkeypatch, dtype)
    dtypes = []
    state.model.neck.pool.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    state.model.head.register_forward_hook(lambda _, __, output: dtypes.append(output.boxes.dtype))
    assert measure_bias_update(state, batch) == pytest.approx(fp32_update, rel=0.02)
    assert dtypes == [dtype, torch.float32]
    assert bool(state.state_dict()["scaler"]) == (dtype == torch.float16)


def test_fp16_step_halves_loss_scale_after_overflow(batch, monkeypatch):
    state = create_state_with_autocast(monkeypatch, torch.float16)
    state_dict = state.state_dict()
    state.load_state_dict({**state_dict, "scaler": {**state_dict["scaler"], "scale": 2.0**40}})
    assert measure_bias_update(state, batch) == 0
    assert state.state_dict()["scaler"]["scale"] == 2.0**39


def test_fp16_run_resumes_in_bfloat16(batch, monkeypatch):
    state_dict = create_state_with_autocast(monkeypatch, torch.float16).state_dict()
    state = create_state_with_autocast(monkeypatch, torch.bfloat16)
    state.load_state_dict(state_dict)
    assert measure_bias_update(state, batch) != 0


def test_gradient_is_clipped_to_maximum_norm(batch):
    state = create_state(optimizer="sgd", clip=0.5, weight_decay=0, momentum=0.5)
    original = [parameter.detach().clone() for parameter in state.model.parameters()]
    state.train_step(batch, CRITERION, 1)
    updates = [(new - old).flatten() for new, old in zip(state.model.parameters(), original)]
    # The first Nesterov step is the gradient times 1 + momentum.
    assert torch.cat(updates).norm().item() == pytest.approx(0.5 * 1.5, rel=1e-3)


def test_running_statistics_equal_batch_statistics_after_first_step(batch):
    state = create_state()
    state.train_step(batch, CRITERION, learning_rate=0)
    layers = state.model.backbone.stem[:2]
    with torch.no_grad():
        eval_output = layers.eval()(convert_to_input(batch))
        train_output = layers.train()(convert_to_input(batch))
    torch.testing.assert_close(eval_output, train_output, rtol=0.01, atol=0.01)
