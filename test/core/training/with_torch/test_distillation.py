import math

import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.export.verification import create_probe_images
from edgeyolo_core.model_file.intermediate_outputs import expose_all_candidates
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_core.models.checkpoints.native import Checkpoint, save_checkpoint
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.network import Network
from edgeyolo_core.training import teacher_model
from edgeyolo_core.training.distillation import Teacher, compute_unexplained_variance
from fixtures.heads import build_head, create_cell_grid, decode_logits
from fixtures.spot_model import RED, create_spot_image

HEAD = build_head("edgeyolo")
CELLS = create_cell_grid(HEAD, (64, 96))
SPOT_CELL_INDEX = 3 * 12 + 5
PIXELS = torch.from_numpy(create_spot_image((96, 64), [(5, 3, RED)]))[None]


def create_student_logits(cell_index, class_id):
    """Return two-class logits that equal the spot model's output for a spot in `cell_index`."""
    logits = torch.full((1, len(CELLS), 7), -30.0)
    logits[0, cell_index, :5] = torch.tensor([0, 0.5, math.log(100 / 8), math.log(50 / 8), 20])
    logits[0, cell_index, 5 + class_id] = 4
    return logits


def compute_loss(teacher, logits):
    feature_maps = [torch.zeros(1, 2, 64 // stride, 96 // stride) for stride in (8, 16, 32)]
    student = decode_logits("edgeyolo", logits, (64, 96))
    return teacher.compute_loss_sum(PIXELS, student, feature_maps, normalizer=1).item()


def test_distillation_loss_matches_scores_by_cell_and_class_name(spot_model):
    teacher = Teacher(str(spot_model), HEAD, ("Red", "blue"), feature_weight=0)
    assert compute_loss(teacher, create_student_logits(SPOT_CELL_INDEX, 0)) == pytest.approx(0, abs=1e-3)
    assert compute_loss(teacher, create_student_logits(SPOT_CELL_INDEX, 1)) > 20
    assert compute_loss(teacher, create_student_logits(SPOT_CELL_INDEX + 1, 0)) > 20


def test_distillation_loss_excludes_classes_unknown_to_teacher(spot_model):
    logits = create_student_logits(SPOT_CELL_INDEX, 0)
    # A confident detection of class 1 in cell 0.
    logits[0, 0, [4, 6]] = 20
    assert compute_loss(Teacher(str(spot_model), HEAD, ("red", "cone"), 0), logits) == pytest.approx(0, abs=1e-3)
    assert compute_loss(Teacher(str(spot_model), HEAD, ("red", "green"), 0), logits) > 10
    assert compute_loss(Teacher(str(spot_model), HEAD, ("cube", "cone"), 0), logits) == 0


def test_distillation_loss_is_half_box_weight_for_half_width_box(spot_model):
    logits = create_student_logits(SPOT_CELL_INDEX, 0)
    logits[0, SPOT_CELL_INDEX, 2] -= math.log(2)
    expected = 5 * 0.5 * math.sqrt(1 / (1 + math.exp(-4)))
    assert compute_loss(Teacher(str(spot_model), HEAD, ("red", "blue"), 0), logits) == pytest.approx(expected, rel=1e-3)


def test_unexplained_variance_is_residual_of_weighted_linear_fit():
    torch.manual_seed(0)
    features = torch.randn(4000, 3)
    noise = torch.randn(4000, 3)
    uniform_weights = torch.ones(4000)
    assert compute_unexplained_variance(features, features @ torch.randn(3, 5) + 7, uniform_weights) < 0.001
    assert compute_unexplained_variance(features, features + noise, uniform_weights) == pytest.approx(0.5, abs=0.02)
    half_noise = torch.cat([features[:2000], noise[2000:]])
    assert compute_unexplained_variance(features, half_noise, (torch.arange(4000) < 2000).float()) < 0.001
    assert compute_unexplained_variance(torch.zeros(4000, 3), noise, uniform_weights) == pytest.approx(1, abs=0.001)


@torch.no_grad()
def test_feature_loss_is_near_zero_when_teacher_is_export_of_student(tmp_path):
    torch.manual_seed(0)
    pixels = torch.randint(256, (4, 256, 256, 3), dtype=torch.uint8)
    images = pixels.permute(0, 3, 1, 2).float()
    exported_network = Network(NETWORKS["edgeyolo_nano"], 1)
    other_network = Network(NETWORKS["edgeyolo_nano"], 1)
    for module in exported_network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    exported_network(images)
    save_checkpoint(tmp_path / "teacher.pt", Checkpoint("edgeyolo_nano", exported_network.eval(), ("a",), (64, 64), ""))
    convert_model(tmp_path / "teacher.pt", tmp_path / "teacher.onnx")
    teacher = Teacher(str(tmp_path / "teacher.onnx"), HEAD, ("b",), feature_weight=1)

    def compute_feature_loss(network):
        feature_maps = network.capture_predictor_inputs()
        return teacher.compute_loss_sum(pixels, network(images)[0], feature_maps, normalizer=1)

    assert compute_feature_loss(exported_network) < 0.01
    assert compute_feature_loss(other_network) > 0.5


@pytest.mark.parametrize("name", ["starter", "yolox_nano"])
def test_released_model_is_valid_teacher_for_non_square_batch(request, name):
    teacher = Teacher(name if name == "starter" else str(request.getfixturevalue(name)), HEAD, ("person",), 1)
    pixels = torch.from_numpy(create_probe_images(2, (96, 64)))
    torch.manual_seed(0)
    student = decode_logits("edgeyolo", torch.randn(2, len(CELLS), 6), (64, 96))
    feature_maps = [torch.randn(2, 2, 64 // stride, 96 // stride) for stride in (8, 16, 32)]
    assert 0 < teacher.compute_loss_sum(pixels, student, feature_maps, normalizer=100) < math.inf


def test_checkpoint_teacher_gives_loss_of_its_model_file():
    pixels = torch.from_numpy(create_probe_images(2, (96, 64)))
    torch.manual_seed(0)
    student = decode_logits("edgeyolo", torch.randn(2, len(CELLS), 6), (64, 96))
    feature_maps = [torch.randn(2, 2, 64 // stride, 96 // stride) for stride in (8, 16, 32)]
    expected, actual = (
        Teacher(str(path), HEAD, ("person",), 1).compute_loss_sum(pixels, student, feature_maps, 100).item()
        for path in (STARTER_FILE, STARTER_FILE.with_suffix(".pt"))
    )
    assert actual == pytest.approx(expected, rel=1e-3)


def test_named_teacher_runs_on_training_device():
    teacher = teacher_model.load_teacher_model("starter", torch.device("meta"))
    assert teacher.device.type == "meta"
    assert teacher.compute_outputs(PIXELS)[0].shape == (1, len(CELLS), 6)


def test_model_file_without_torch_network_runs_on_cpu(spot_model):
    teacher = teacher_model.load_teacher_model(str(spot_model), torch.device("meta"))
    assert (teacher.device.type, teacher.compute_outputs(PIXELS)[0].device.type) == ("cpu", "meta")


def test_teacher_rejects_fixed_size_model(fixed_size_model):
    with pytest.raises(UserError, match="has a fixed batch size or input size"):
        Teacher(str(fixed_size_model), HEAD, ("red",), 1)


def test_teacher_rejects_model_without_feature_maps(spot_model, monkeypatch):
    monkeypatch.setattr(teacher_model, "expose_feature_maps", expose_all_candidates)
    with pytest.raises(UserError, match="one box for each of the student's cells"):
        Teacher(str(spot_model), HEAD, ("red",), feature_weight=1)


def test_teacher_rejects_anchor_based_student(spot_model):
    with pytest.raises(UserError, match="needs an anchor-free student"):
        Teacher(str(spot_model), build_head("yolov7"), ("red",), 1)


@pytest.mark.parametrize("strides", [(16, 32), (32, 16, 8)])
def test_teacher_rejects_student_with_different_cell_grid_or_order(spot_model, strides):
    with pytest.raises(UserError, match="one box for each of the student's cells"):
        Teacher(str(spot_model), NETWORKS["ppyoloe_s"].head.build([8] * len(strides), strides, 1), ("red",), 1)
