"""Finds or downloads the directory of a zero-shot detector. It imports neither torch nor transformers."""

from __future__ import annotations

import json
import logging
import re
from pathlib import Path

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.hugging_face import configure_hub_client
from edgeyolo_core.common.paths import expand_user_path

log = logging.getLogger(__name__)

_ALIASES = {"owlvit": "google/owlvit-base-patch32"}
OWL_MODEL_TYPES = ("owlvit", "owlv2")
MODEL_TYPES = (*OWL_MODEL_TYPES, "grounding-dino", "mm-grounding-dino")
# OWNER/NAME, unless it is the relative path of a model file.
_REPOSITORY_PATTERN = re.compile(r"\w[\w-]*/\w[\w.-]*(?<!\.onnx)(?<!\.pth)(?<!\.pt)", re.ASCII)
# The configuration, the tokenizer and the weights. Pickles and Python files can run code.
_FILE_PATTERNS = ["*.json", "*.txt", "*.safetensors"]


def is_zero_shot_model(model: str) -> bool:
    """Return whether `model` is owlvit, a transformers directory, or a hub name that is not a local path."""
    path = expand_user_path(model)
    if model in _ALIASES or (path / "config.json").is_file():
        return True
    return bool(_REPOSITORY_PATTERN.fullmatch(model)) and not path.exists()


def resolve_model_directory(model: str) -> tuple[Path, dict[str, str]]:
    """Return the directory of `model`, which `is_zero_shot_model` accepts, and its provenance.

    A directory takes precedence over a name. A hub model is downloaded to the Hugging Face cache, unless it is there.
    The provenance has "model", which is the repository or the directory's name, and the repository's "revision".

    Raises:
        UserError: The download fails, or the model is not a supported zero-shot detector.
    """
    directory = expand_user_path(model)
    if (directory / "config.json").is_file():
        _check_model_type(directory / "config.json", model)
        return directory, {"model": directory.resolve().name}
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.utils import httpx

    configure_hub_client()
    # It has a handler of its own, so its retry warnings would appear twice.
    logging.getLogger("huggingface_hub").propagate = False
    repository = _ALIASES.get(model, model)
    log.info("Loading https://huggingface.co/%s", repository)
    try:
        # First, so that a wrong name does not download gigabytes.
        _check_model_type(Path(hf_hub_download(repository, "config.json", token=False)), repository)
        directory = Path(snapshot_download(repository, allow_patterns=_FILE_PATTERNS, token=False))
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot download {repository} from Hugging Face: {reason}. Check the name and the connection, or run "
            f"`hf download {repository} --local-dir DIR` on another machine and give DIR as MODEL."
        ) from error
    return directory, {"model": repository, "revision": directory.name}


def _check_model_type(config_path: Path, model: str) -> None:
    try:
        model_type = json.loads(config_path.read_bytes())["model_type"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{config_path} is not a JSON object with a model_type. Download {model} again.") from error
    if model_type not in MODEL_TYPES:
        raise UserError(
            f"{model} has model_type {model_type!r}, but --prompt needs a zero-shot detector: "
            f"{', '.join(MODEL_TYPES)}. Use owlvit."
        )
