import io

import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_core.models.checkpoints.native import load_checkpoint
from edgeyolo_core.training.initialization import create_initial_model
from edgeyolo_core.training.recipe import Recipe
from fixtures import parity


@torch.no_grad()
def test_initial_model_keeps_weights_of_matching_classes_from_official_checkpoint(
    shared_directory, mirror_server, tmp_path
):
    buffer = io.BytesIO()
    torch.save(parity.create_checkpoint("edgeyolo_tiny_lrelu"), buffer)
    mirror_server.files["/edgeyolo_tiny_lrelu_coco.pth"] = buffer.getvalue()
    for _ in range(2):
        initial = create_initial_model(Recipe(model="edgeyolo-tiny-lrelu-coco"), ("class 79", "cone", "Class 2"))
    assert len(mirror_server.requests) == 1
    reference = parity.load_reference("edgeyolo_tiny_lrelu")
    actual = initial.network.predict(torch.from_numpy(reference["input"]).float()).numpy()
    assert actual.shape[2] == 8
    assert (
        parity.compute_max_error(actual[..., [0, 1, 2, 3, 4, 5, 7]], reference["output"][..., [0, 1, 2, 3, 4, 84, 7]])
        <= 1
    )
    assert actual[..., 6].mean() < 0.1
    assert (initial.size_wh, initial.is_pretrained) == ((640, 640), True)


def test_initial_model_defaults_to_starter_with_person_weights():
    initial = create_initial_model(Recipe(), ("cone", "person"))
    bundled = load_checkpoint(STARTER_FILE.with_suffix(".pt"))
    key = "levels.1.predictor.classes.weight"
    assert torch.equal(initial.network.head.get_parameter(key)[1], bundled.network.head.get_parameter(key)[0])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": "edgeyolo-nanno"}, "Did you mean 'edgeyolo-nano'"),
        ({"model": "yolox_nano"}, "Did you mean 'yolox-nano'"),
        ({"model": str(STARTER_FILE)}, "only model files of YOLOX.*Give its checkpoint"),
        ({"model": "best.pt", "imagenet": True}, "is already pretrained"),
        ({"model": "edgeyolo-tiny", "imagenet": True}, "only edgeyolo-nano"),
        ({"model": "edgeyolo-nano", "freeze": "backbone"}, "starts from random weights"),
    ],
)
def test_create_initial_model_rejects_invalid_model_settings(overrides, message):
    with pytest.raises(UserError, match=message):
        create_initial_model(Recipe(**overrides), ("a",))
