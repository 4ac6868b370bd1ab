"""`label --prompt` with tiny models, from a directory and from a mock hub."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import huggingface_hub
from safetensors.torch import load_file, save_file

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from edgeyolo_core.labeling.zero_shot.model_source import resolve_model_directory
from edgeyolo_ros.cli import main
from fixtures.zero_shot_models import write_grounding_dino_model, write_owl_model


@pytest.fixture
def model_directory(tmp_path):
    write_owl_model(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture
def run_label(tmp_path):
    def run(model, *flags, prompt="cone=a yellow cone"):
        output = str(tmp_path / "data")
        return main(["label", str(model), str(SAMPLE_IMAGE_PATH), "--out", output, "--prompt", prompt, *flags])

    return run


def edit_weights(directory, edit):
    tensors = load_file(directory / "model.safetensors")
    edit(tensors)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("write_model", [write_owl_model, write_grounding_dino_model])
def test_dataset_records_model_prompts_and_thresholds(write_model, run_label, tmp_path, caplog):
    write_model(tmp_path / "tiny")
    assert run_label(tmp_path / "tiny", "--prompt", "cube=a cube", "--class-thresholds", "cone=0.001", "cube=1") == 0
    content = json.loads((tmp_path / "data/annotations/instances_default.json").read_text())
    assert content["info"]["description"] == "Model-labelled by tiny"
    assert [category["name"] for category in content["categories"]] == ["cone", "cube"]
    assert content["recordings"][0]["parameters"] == {
        "model": "tiny",
        "prompts": {"cone": "a yellow cone", "cube": "a cube"},
        "class_thresholds": {"cone": 0.001, "cube": 1},
    }
    assert "'a cube' found nothing in 1 frames" in caplog.text


def test_mask_discards_boxes_in_excluded_region(model_directory, run_label, tmp_path):
    max_overlaps = []
    for flags in ([], ["--mask", "0,0,0.5,1"]):
        assert run_label(model_directory, "--class-thresholds", "cone=0.001", *flags) == 0
        content = json.loads((tmp_path / "data/annotations/instances_default.json").read_text())
        middle = content["images"][0]["width"] / 2
        boxes = [annotation["bbox"] for annotation in content["annotations"]]
        max_overlaps.append(max((middle - left) / width for left, _, width, _ in boxes))
        (tmp_path / "data").rename(tmp_path / f"data{len(flags)}")
    assert max_overlaps[1] < 0.71 < max_overlaps[0]


def test_directory_takes_precedence_over_model_name(model_directory, tmp_path, monkeypatch):
    model_directory.rename(tmp_path / "owlvit")
    monkeypatch.chdir(tmp_path)
    assert resolve_model_directory("owlvit") == (Path("owlvit"), {"model": "owlvit"})


def remove_box_head(directory):
    edit_weights(directory, lambda tensors: tensors.pop("box_head.dense0.bias"))


def lower_all_scores(directory):
    edit_weights(directory, lambda tensors: tensors["class_head.logit_shift.bias"].fill_(-100))


def replace_weights_with_pickle(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lower_all_scores, "'a yellow cone' found nothing in 1 frames"),
        (remove_box_head, "lacks 1 weights, such as box_head.dense0.bias"),
        (replace_weights_with_pickle, ".safetensors weights"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"truncated"), "Cannot load"),
        (lambda directory: (directory / "tokenizer.json").unlink(), "tokenizer"),
        (lambda directory: (directory / "config.json").write_text("[]"), "is not a JSON object with a model_type"),
        (lambda directory: (directory / "config.json").write_text('{"model_type": "detr"}'), "has model_type 'detr'"),
    ],
)
def test_unusable_model_is_reported_and_writes_nothing(edit, expected_message, model_directory, run_label, capsys):
    edit(model_directory)
    assert run_label(model_directory) == 1
    assert expected_message in capsys.readouterr().err
    assert list(model_directory.parent.iterdir()) == [model_directory]


def test_prompt_beyond_token_limit_is_rejected(model_directory, run_label, capsys):
    assert run_label(model_directory, prompt="cone=" + "a" * 31) == 1
    assert "The prompt for 'cone' is 31 tokens long, but the model's limit is 30" in capsys.readouterr().err


@pytest.mark.parametrize("status", [403, 404])
def test_failed_download_is_reported_and_sends_no_telemetry(status, run_label, tmp_path, monkeypatch, capsys):
    user_agents = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            user_agents.append(self.headers["User-Agent"])
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
        assert run_label("owlvit") == 1
        server.shutdown()
    assert "Cannot download google/owlvit-base-patch32 from Hugging Face: " in capsys.readouterr().err
    assert user_agents
    assert not any("torch" in user_agent for user_agent in user_agents)
    assert not (tmp_path / "data").exists()
