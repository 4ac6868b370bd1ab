import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.labeling.zero_shot.int8_linear import Int8Linear
from edgeyolo_core.labeling.zero_shot.networks import load_network
from fixtures.zero_shot_models import OWL_IMAGE_SIDE, write_grounding_dino_model, write_owl_model

IMAGE = np.random.default_rng(0).integers(0, 256, (OWL_IMAGE_SIDE, OWL_IMAGE_SIDE, 3), np.uint8)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@pytest.mark.parametrize("prefix", ["OwlViT", "Owlv2"])
def test_owl_network_matches_transformers_in_fp32_and_approximates_it_in_int8(prefix, tmp_path):
    model, tokenizer = write_owl_model(tmp_path, prefix)
    long_text = "a very long description of a box"
    # The last prompt leaves no room for the template.
    tokens = tokenizer(["a photo of a cone", "a photo of an egg", long_text], padding=True, return_tensors="pt")
    pixels = torch.tensor((IMAGE[..., ::-1] / 255 - CLIP_MEAN) / CLIP_STD).float().permute(2, 0, 1)[None]
    with torch.no_grad():
        expected = model(pixel_values=pixels, **tokens)
    network = load_network(tmp_path, {"cone": "cone", "egg": "an egg", "box": long_text})
    fp32_output = network.predict_boxes(IMAGE)
    network.quantize()
    for output, tolerance in ((fp32_output, 1e-4), (network.predict_boxes(IMAGE), 0.03)):
        assert output.cxcywh == pytest.approx(expected.pred_boxes[0].numpy(), abs=tolerance)
        assert output.logits == pytest.approx(expected.logits[0].numpy(), abs=tolerance)
        assert output.embeddings == pytest.approx(expected.class_embeds[0].numpy(), abs=tolerance)


@pytest.mark.parametrize(("size_wh", "columns", "rows"), [((200, 100), 4, 2), ((30, 40), 3, 4), ((999, 1), 4, 1)])
def test_owl_network_predicts_boxes_only_for_patches_of_the_image(size_wh, columns, rows, tmp_path):
    model, _ = write_owl_model(tmp_path)
    for parameter in model.box_head.dense2.parameters():
        torch.nn.init.zeros_(parameter)
    model.save_pretrained(tmp_path)
    output = load_network(tmp_path, {"cone": "cone"}).predict_boxes(np.zeros((*size_wh[::-1], 3), np.uint8))
    # Without an offset from the head, a box has the size of its patch, and is centered on its lower right corner.
    expected = [[(x + 1) / columns, (y + 1) / rows, 1 / columns, 1 / rows] for y in range(rows) for x in range(columns)]
    assert output.cxcywh == pytest.approx(np.array(expected), abs=0.002)


def test_grounding_dino_network_takes_each_logit_from_tokens_of_its_prompt(tmp_path):
    model, processor = write_grounding_dino_model(tmp_path)
    with torch.no_grad():
        expected = model(**processor(images=IMAGE[..., ::-1].copy(), text="a yellow cone. cube.", return_tensors="pt"))
    output = load_network(tmp_path, {"cone": "A yellow cone", "cube": "cube"}).predict_boxes(IMAGE)
    logits = expected.logits[0].numpy()
    assert output.logits == pytest.approx(np.column_stack([logits[:, 1:4].max(1), logits[:, 5]]), abs=1e-3)
    assert output.cxcywh == pytest.approx(expected.pred_boxes[0].numpy(), abs=1e-4)
    with pytest.raises(UserError, match="together are 15 tokens long, but the model's limit is 14"):
        load_network(tmp_path, {"cone": "cone " * 14})


def test_load_network_ignores_code_that_config_names(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_owl_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["attn_implementation"] = config["vision_config"]["attn_implementation"] = "example/kernel"
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForZeroShotObjectDetection": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text("raise SystemExit('custom.py ran')")
    assert load_network(tmp_path, {"cone": "cone"}).predict_boxes(IMAGE).logits.shape == (16, 1)


def test_int8_linear_is_accurate_for_tokens_of_very_different_ranges():
    torch.manual_seed(0)
    linear = torch.nn.Linear(64, 16)
    features = torch.randn(1, 4, 64) * torch.tensor([1000, 1, 0.001, 0])[:, None] + 0.5
    with torch.no_grad():
        expected = linear(features)
        relative_errors = (Int8Linear(linear)(features) - expected).norm(dim=2) / expected.norm(dim=2)
    assert relative_errors.max() < 0.02
