import io
import zipfile

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.models.checkpoints.native import load_checkpoint
from fixtures import parity
from fixtures.mutations import JSON_STRUCTURES, mutate_container
from fixtures.networks import UNEXPECTED_TENSORS

NETWORK_NAME = "edgeyolo_tiny_lrelu"


@pytest.fixture
def checkpoint(shared_directory):
    return parity.create_checkpoint(NETWORK_NAME)


@pytest.fixture
def round_trip(tmp_path):
    """A function that saves `content` with torch.save and loads it with `load_checkpoint`."""

    def save_and_load(content, **options):
        torch.save(content, tmp_path / "c.pth", **options)
        return load_checkpoint(tmp_path / "c.pth")

    return save_and_load


def create_config(stride=2, activation="nn.LeakyReLU(0.1)"):
    """Return the first layers of edgeyolo_tiny_lrelu's cfg_data, with `stride` and `activation` in layer 0."""
    rows = [
        [-1, 1, "RepConv", [32, 3, stride, "None", 1, activation]],
        [-1, 1, "RepConv", [64, 3, 2, "None", 1, "nn.LeakyReLU(0.1)"]],
        [-1, 1, "Conv", [32, 1, 1, "None", 1, "nn.LeakyReLU(0.1)"]],
    ]
    return {"nc": 3, "backbone": rows, "head": []}


@pytest.mark.parametrize("serialize", [dict, yaml.safe_dump])
def test_load_checkpoint_ignores_stale_class_count_and_does_not_modify_file(checkpoint, tmp_path, serialize):
    torch.save({**checkpoint, "cfg_data": serialize(create_config())}, tmp_path / "c.pth")
    original_bytes = (tmp_path / "c.pth").read_bytes()
    assert load_checkpoint(tmp_path / "c.pth").network.class_count == 80
    assert (tmp_path / "c.pth").read_bytes() == original_bytes


@pytest.mark.parametrize(
    "overrides", [{"stride": 1}, {"activation": "nn.ReLU()"}, {"activation": "nn.SiLU()"}, {"activation": False}]
)
def test_load_checkpoint_rejects_config_with_different_stride_or_activation(checkpoint, round_trip, overrides):
    with pytest.raises(UserError, match="describes layer 0 as"):
        round_trip({**checkpoint, "cfg_data": create_config(**overrides)})


def test_load_checkpoint_rejects_yaml_alias_bomb_in_config(checkpoint, round_trip):
    text = "l0: &l0 [1]\n" + "".join(f"l{n + 1}: &l{n + 1} [*l{n}, *l{n}]\n" for n in range(22))
    with pytest.raises(UserError, match=r"cfg_data.* 200,000 values"):
        round_trip({**checkpoint, "cfg_data": text + "backbone: [[-1, 1, Conv, [1, 1, 2, *l22]]]"})


@settings(max_examples=settings().max_examples // 20)
@given(st.data())
def test_load_checkpoint_returns_valid_network_or_user_error_for_mutated_field(checkpoint, round_trip, data):
    content = mutate_container(
        data.draw, {**checkpoint, "cfg_data": create_config(), "pixel_range": 255}, JSON_STRUCTURES | UNEXPECTED_TENSORS
    )
    try:
        loaded = round_trip(content)
    except UserError as error:
        assert "c.pth" in str(error)  # noqa: PT017
    else:
        assert (loaded.name, loaded.network.class_count) == (NETWORK_NAME, 80)
        assert all(tensor.isfinite().all() for tensor in loaded.network.state_dict().values())


@pytest.mark.parametrize("module", [b"numpy.core.multiarray", b"numpy._core.multiarray"])
def test_load_checkpoint_accepts_scalars_from_numpy_1_and_2(checkpoint, tmp_path, module):
    saved = io.BytesIO()
    torch.save({**checkpoint, "ap50": np.float64(0.5)}, saved)
    installed_module = np.float64(0).__reduce__()[0].__module__.encode()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tmp_path / "c.pth", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert installed_module in content
                content = content.replace(installed_module, module)
            target.writestr(name, content)
    assert load_checkpoint(tmp_path / "c.pth").name == NETWORK_NAME


@pytest.mark.parametrize("is_zip", [True, False])
def test_load_checkpoint_does_not_execute_pickled_code(checkpoint, round_trip, tmp_path, is_zip):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(UserError, match="code from a checkpoint is never run"):
        round_trip({**checkpoint, "extra": Payload()}, _use_new_zipfile_serialization=is_zip)
    assert not (tmp_path / "ran").exists()


def test_load_checkpoint_rejects_old_torch(checkpoint, round_trip, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.1.0a0+41361538.nv23.06"))
    with pytest.raises(UserError, match=r"needs 2\.6 or later.*On a PC"):
        round_trip(checkpoint)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.2.bn.bias", None, "nearest to edgeyolo_tiny_lrelu, but model.2.bn.bias is missing"),
        ("model.77.ia.1.implicit", None, "model.77.ia.1.implicit is missing"),
        ("model.2.gate.weight", [0.0], "model.2.gate.weight is not expected"),
        ("model.2.bn.bias", [0.0], r"model.2.bn.bias is \(1,\) instead of \(32,\)"),
        ("model.6.conv.weight", [0.0], "tensors for 57 layers, but .* has 56"),
        ("model.2.bn.bias", [float("nan")] * 32, "model.2.bn.bias is not finite"),
        ("model.77.cls_preds.0.bias", [0.0] * 10_001, "predicts 10,001 classes, but a model has from 1 to 10,000"),
        ("model.78.cls_preds.0.bias", [0.0], "its head is layer 78"),
    ],
)
def test_load_checkpoint_rejects_missing_unexpected_or_invalid_tensor(checkpoint, round_trip, key, value, message):
    if value is None:
        del checkpoint["model"][key]
    else:
        checkpoint["model"][key] = torch.tensor(value)
    with pytest.raises(UserError, match=message):
        round_trip(checkpoint)


@pytest.mark.parametrize("content", [[1, 2], {"model": "yolo"}, {"model": {"fc.weight": torch.zeros(1)}}])
def test_load_checkpoint_rejects_checkpoint_of_other_framework(round_trip, content):
    with pytest.raises(UserError, match="not an EdgeYOLO checkpoint"):
        round_trip(content)


@pytest.mark.parametrize("length", [0, 5000])
def test_load_checkpoint_rejects_truncated_file(checkpoint, tmp_path, length):
    torch.save(checkpoint, tmp_path / "c.pth")
    (tmp_path / "c.pth").write_bytes((tmp_path / "c.pth").read_bytes()[:length])
    with pytest.raises(UserError, match="is truncated"):
        load_checkpoint(tmp_path / "c.pth")


def test_load_checkpoint_rescales_first_layer_if_pixel_range_is_1(checkpoint, round_trip):
    images = torch.from_numpy(parity.load_reference(NETWORK_NAME)["input"]).float()
    with torch.no_grad():
        expected = round_trip(checkpoint).network.predict(images / 255).numpy()
        actual = round_trip({**checkpoint, "pixel_range": 1}).network.predict(images).numpy()
    assert parity.compute_max_error(actual, expected) <= 1
