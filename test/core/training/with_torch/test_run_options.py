import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.training import run
from edgeyolo_core.training.initialization import create_initial_model
from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.run import train_model
from fixtures.datasets import write_shapes_dataset
from fixtures.runs import SMALL_RECIPE, assert_runs_equal, train_one_step


@pytest.fixture
def dataset_path(tmp_path):
    return write_shapes_dataset(tmp_path / "shapes", train=12, val=2)


def test_run_with_every_option_resumes_exactly_and_stores_variant(dataset_path, tmp_path):
    variant = {"neck": "slim", "shuffle": "linear", "attention": "se", "sam": True, "weighted_residuals": True}
    regularization = {"drop_block": 0.1, "cmbn": True, "adversarial": 0.5, "cutmix": 0.5, "label_smoothing": 0.1}
    overrides = {**SMALL_RECIPE, **variant, **regularization, "model": "yolov4-tiny", "epochs": 2, "accumulate": 2}
    overrides.update(random_shapes=1.4, fit_anchors=True)
    train_model(dataset_path, tmp_path / "uninterrupted", overrides)
    train_one_step(dataset_path, tmp_path / "resumed", overrides)
    train_model(dataset_path, tmp_path / "resumed", {}, resume=True)
    assert_runs_equal(tmp_path / "resumed", tmp_path / "uninterrupted")

    best_path = str(tmp_path / "uninterrupted/best.pt")
    network = create_initial_model(Recipe(model=best_path, sam=True), ("a",)).network
    assert network.variant.get_variant_overrides() == variant
    assert network.head.anchors.max() < 64
    with pytest.raises(UserError, match=r"attention is 'cbam', but .* was trained with 'se'"):
        create_initial_model(Recipe(model=best_path, attention="cbam"), ("a",))


@pytest.mark.parametrize(("fraction", "expected_updates"), [(0, 6), (0.4, 4)])
def test_frozen_statistics_stops_batch_norm_updates(dataset_path, tmp_path, monkeypatch, fraction, expected_updates):
    monkeypatch.setattr(run, "convert_model", lambda *_: None)
    train_model(dataset_path, tmp_path / "run", {**SMALL_RECIPE, "epochs": 2, "frozen_statistics": fraction})
    weights = torch.load(tmp_path / "run/last.pt", weights_only=True)["training"]["learner"]["live"]
    key = "neck.pool.mix.norm.num_batches_tracked"
    assert weights[key] - create_initial_model(Recipe(), ("a",)).network.get_buffer(key) == expected_updates


@pytest.mark.parametrize(("model", "expected_ratio"), [("starter", 4), ("edgeyolo-nano", 1)])
def test_pretrained_box_weight_scales_box_loss_of_pretrained_network(dataset_path, tmp_path, model, expected_ratio):
    box_losses = []
    for weight in (1, 4):
        directory = tmp_path / str(weight)
        train_one_step(dataset_path, directory, {**SMALL_RECIPE, "model": model, "pretrained_box_weight": weight})
        box_losses.append(torch.load(directory / "last.pt", weights_only=True)["training"]["progress"]["loss_sums"][0])
    assert box_losses[1] / box_losses[0] == pytest.approx(expected_ratio)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"assigner": "anchor_cost"}, "starter is anchor-free. Use one of simota, atss, task_aligned"),
        ({"loss": "per_image"}, "starter is anchor-free"),
        ({"fit_anchors": True}, "is anchor-free"),
        ({"model": "yolov4-tiny", "early_assigner": "atss"}, "is anchor-based. Use one of anchor_shape, anchor_cost"),
        ({"model": "ppyoloe-s", "loss": "per_cell"}, "predicts no objectness"),
    ],
)
def test_train_model_rejects_setting_incompatible_with_head(dataset_path, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train_model(dataset_path, tmp_path / "run", {**SMALL_RECIPE, **overrides})
    assert not (tmp_path / "run").exists()
