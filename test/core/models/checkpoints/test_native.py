import math

import cv2
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional

from edgeyolo_core import Detector, UserError
from edgeyolo_core.datasets.image_cache import read_split_image
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_core.models.backbones.mobilenet import CONV_SMALL, MobileNet
from edgeyolo_core.models.checkpoints.native import Checkpoint, load_checkpoint, save_checkpoint
from edgeyolo_core.models.families.registry import NETWORKS
from edgeyolo_core.models.imagenet_weights import download_weights, load_imagenet_weights
from edgeyolo_core.models.network import Network

STARTER_CHECKPOINT = STARTER_FILE.with_suffix(".pt")
IMAGENET_ZEBRA_INDEX = 340


def test_starter_checkpoint_is_small_and_matches_starter_model_file(tmp_path):
    assert STARTER_FILE.stat().st_size + STARTER_CHECKPOINT.stat().st_size <= 14e6
    weights = torch.load(STARTER_CHECKPOINT, weights_only=True)["weights"]
    assert weights["neck.outs.0.point_conv.weight"].dtype == torch.float16
    assert 1e6 < sum(tensor.numel() for tensor in weights.values()) < 2e6
    convert_model(STARTER_CHECKPOINT, tmp_path / "m.onnx")
    image = cv2.imread(str(SAMPLE_IMAGE_PATH))
    exported = Detector(tmp_path / "m.onnx", backend="onnxruntime")(image)
    bundled = Detector("starter", backend="onnxruntime")(image)
    assert exported.names == bundled.names != []
    assert exported.xyxy == pytest.approx(bundled.xyxy, abs=0.1)


@pytest.fixture
def checkpoint():
    return Checkpoint("edgeyolo_nano", Network(NETWORKS["edgeyolo_nano"], 1), ("a",), (64, 96), "a test")


def test_save_checkpoint_in_fp16_preserves_variance_above_fp16_range(checkpoint, tmp_path):
    checkpoint.network.get_buffer("backbone.stem.0.norm.running_var")[0] = 1e5
    save_checkpoint(tmp_path / "c.pt", checkpoint, fp16=True)
    loaded = load_checkpoint(tmp_path / "c.pt")
    assert (tmp_path / "c.pt").stat().st_size < 4e6
    assert (loaded.classes, loaded.size_wh) == (("a",), (64, 96))
    torch.testing.assert_close(loaded.network.state_dict(), checkpoint.network.state_dict(), rtol=1e-3, atol=1e-6)


def test_save_checkpoint_keeps_existing_file_if_weights_are_not_finite(checkpoint, tmp_path):
    (tmp_path / "c.pt").write_text("good")
    checkpoint.network.get_buffer("neck.pool.mix.norm.running_var")[0] = math.inf
    with pytest.raises(UserError, match="running_var is not finite"):
        save_checkpoint(tmp_path / "c.pt", checkpoint)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["good"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 2}, "checkpoint format 2, but this version reads 1"),
        ({"classes": ["a", "b"]}, "is corrupt"),
        ({"network": "edgeyolo_huge"}, "contains a network that this version does not support"),
        ({"classes": ["a"] * 10_001}, "10,001 classes, but the limit is 10,000"),
        ({"size_wh": [96_000, 64]}, "96000x64, where a side must be from 1 to 8192"),
        ({"variant": {"width": 1000}}, "this version does not support.*'width'"),
        ({"origin": print}, "code from a checkpoint is never run"),
    ],
)
def test_load_checkpoint_rejects_invalid_field(checkpoint, tmp_path, overrides, message):
    save_checkpoint(tmp_path / "c.pt", checkpoint)
    torch.save({**torch.load(tmp_path / "c.pt", weights_only=True), **overrides}, tmp_path / "c.pt")
    with pytest.raises(UserError, match=message):
        load_checkpoint(tmp_path / "c.pt")


@torch.no_grad()
def test_backbone_with_imagenet_weights_classifies_zebra(shared_directory):
    """Attach timm's classifier to the backbone. This test downloads 15 MB from Hugging Face."""
    tensors = download_weights(CONV_SMALL.imagenet_weights)
    backbone = MobileNet(CONV_SMALL).eval()
    load_imagenet_weights(backbone, tensors)

    def apply_conv_block(x, conv_name, norm_name):
        statistics = (tensors[f"{norm_name}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, tensors[f"{conv_name}.weight"]), *statistics).relu()

    dataset = read_dataset(shared_directory / "data/coco/annotations/instances_train.json").select_classes(["zebra"])
    split = dataset.splits["train"]
    pixels = cv2.resize(read_split_image(split, split.box_image_indices[split.area.argmax()]), (256, 256))
    features = backbone(torch.from_numpy(pixels).permute(2, 0, 1)[None].float())[-1]
    pooled = apply_conv_block(features, "blocks.4.0.conv", "blocks.4.0.bn1").mean((2, 3), keepdim=True)
    hidden = apply_conv_block(pooled, "conv_head", "norm_head").flatten()
    logits = functional.linear(hidden, tensors["classifier.weight"], tensors["classifier.bias"])
    assert logits.softmax(0)[IMAGENET_ZEBRA_INDEX] > 0.5
