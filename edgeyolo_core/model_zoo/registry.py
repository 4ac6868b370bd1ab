"""Named models: the bundled starter, and pretrained models that are downloaded and cached on first use."""

from __future__ import annotations

import http.client
import logging
import os
import threading
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable

from edgeyolo_core.common.atomic_write import (
    check_cache_writable,
    create_temporary_directory,
    replace_atomically,
    translate_write_errors,
)
from edgeyolo_core.common.child_process import run_in_child_process
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.common.paths import expand_user_path, get_cache_directory
from edgeyolo_core.common.temporary_directory import remove_stale_directories
from edgeyolo_core.model_file.format import FORMAT_VERSION
from edgeyolo_core.model_zoo.download import download_file

log = logging.getLogger(__name__)

_EDGEYOLO_URL = "https://github.com/LSH9832/edgeyolo/releases/download"
_YOLOX_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"

STARTER = "starter"
STARTER_FILE = Path(__file__).parents[1] / "weights" / "starter.onnx"


@dataclass(frozen=True)
class KnownModel:
    """A downloadable pretrained model.

    Attributes:
        url: The upstream release file.
        source_format: That file's format, as in `edgeyolo export --from`.
        dataset: The name of its training dataset.
        input_side: The side of its square default input, in pixels.
    """

    url: str
    source_format: str
    dataset: str
    input_side: int

    @property
    def file_name(self) -> str:
        """The last component of `url`."""
        return self.url.rpartition("/")[2]


def _create_edgeyolo_entry(network: str, dataset: str) -> tuple[str, KnownModel]:
    stem = f"{network}_{dataset.lower()}"
    # edgeyolo_visdrone has two releases; v1.0.0 is the newer.
    release = "v1.0.0" if stem == "edgeyolo_visdrone" else "v0.0.0"
    return stem.replace("_", "-"), KnownModel(f"{_EDGEYOLO_URL}/{release}/{stem}.pth", "edgeyolo", dataset, 640)


KNOWN_MODELS = {
    **dict(
        _create_edgeyolo_entry(network, dataset)
        for dataset in ("COCO", "VisDrone")
        for network in ("edgeyolo_tiny_lrelu", "edgeyolo_tiny", "edgeyolo_s", "edgeyolo_m", "edgeyolo")
    ),
    "yolox-nano": KnownModel(f"{_YOLOX_URL}/yolox_nano.onnx", "yolox", "COCO", 416),
    "yolox-tiny": KnownModel(f"{_YOLOX_URL}/yolox_tiny.onnx", "yolox", "COCO", 416),
    "yolox-s": KnownModel(f"{_YOLOX_URL}/yolox_s.onnx", "yolox", "COCO", 640),
}


def get_cached_model_path(name: str) -> Path:
    """Return the cache path of the model file of the known model `name`. It may not exist yet."""
    return get_cache_directory() / "models" / f"{name}.v{FORMAT_VERSION}.onnx"


def resolve_model_path(model: str | os.PathLike[str], stop: threading.Event | None = None) -> Path:
    """Return the model file for `model`, a path or a known name. Download and convert it if it is not cached.

    Raises:
        UserError: `model` is unknown, or its download or conversion failed.
        Cancelled: `stop` was set during the download or conversion.
    """
    name = os.fspath(model)
    path = expand_user_path(name)
    if path.is_file():
        return path
    if name == STARTER:
        return STARTER_FILE
    _check_known_name(name)
    cached_path = get_cached_model_path(name)
    # Also on a cache hit: a process can be killed after it stores the model and before it removes the download.
    remove_stale_directories(cached_path.parent)
    if not cached_path.is_file():
        _download_and_convert_model(name, cached_path, stop or threading.Event())
    return cached_path


def check_model_exists(model: str) -> None:
    """Raise `UserError` unless `model` is a file or a known name. Download nothing."""
    if not expand_user_path(model).is_file() and model != STARTER:
        _check_known_name(model)


def resolve_checkpoint_path(model: str, other_names: Iterable[str] = ()) -> Path:
    """Return the checkpoint to fine-tune, or a YOLOX name's model file, and download it if it is not cached.

    Args:
        model: A path or a known name.
        other_names: Additional names to suggest if `model` is unknown.

    Raises:
        UserError: `model` is unknown, or its download failed.
    """
    path = expand_user_path(model)
    if path.is_file():
        return path
    if model == STARTER:
        return STARTER_FILE.with_suffix(".pt")
    _check_known_name(model, other_names)
    known_model = KNOWN_MODELS[model]
    if known_model.source_format == "yolox":
        return resolve_model_path(model)
    path = get_cached_model_path(model).with_name(known_model.file_name)
    if not path.is_file():
        check_cache_writable(path)
        with replace_atomically(path) as temporary_path:
            url = _download_source_file(model, temporary_path, threading.Event(), "give it as --model")
            # A captive portal's page, or a truncated response without Content-Length, would be cached permanently.
            if not _is_checkpoint(temporary_path):
                raise UserError(f"{url} is not a PyTorch checkpoint, or is truncated. Check the connection.")
    return path


def _is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a zip file or a pickle, which torch wrote before version 1.6."""
    with open(path, "rb") as file:
        return file.read(1) == b"\x80" or zipfile.is_zipfile(file)


def _check_known_name(name: str, other_names: Iterable[str] = ()) -> None:
    if name in KNOWN_MODELS:
        return
    suggestion = format_suggestion(name, [STARTER, *KNOWN_MODELS, *other_names])
    message = f"The model {name!r} is neither a file nor a known name.{suggestion} `edgeyolo models` lists them."
    if not other_names:
        message += " Those for `train --model` have no weights until they are trained."
    raise UserError(message)


def _download_and_convert_model(name: str, destination: Path, stop: threading.Event) -> None:
    # Only a first download needs the converters.
    from edgeyolo_core.export.convert import convert_model

    file_name = KNOWN_MODELS[name].file_name
    source_format = KNOWN_MODELS[name].source_format
    check_cache_writable(destination)
    with create_temporary_directory(destination.parent) as directory:
        source = directory / file_name
        option = "" if source_format == "edgeyolo" else f" --from {source_format}"
        url = _download_source_file(name, source, stop, f"run `edgeyolo export {file_name}{option} -o {name}.onnx`")
        log.info("Converting %s into %s", file_name, destination)
        arguments = {"source": str(source), "destination": str(destination), "source_format": source_format}
        try:
            run_in_child_process(f"Converting {name}", convert_model, arguments, stop)
        except UserError as error:
            raise UserError(str(error).replace(str(source), url)) from error


def _download_source_file(name: str, destination: Path, stop: threading.Event, offline_hint: str) -> str:
    """Download the release file of `name`, from $EDGEYOLO_MIRROR if that is set, and return the URL that was used."""
    known_model = KNOWN_MODELS[name]
    mirror = os.environ.get("EDGEYOLO_MIRROR")
    url = f"{mirror.rstrip('/')}/{known_model.file_name}" if mirror else known_model.url
    log.info("Downloading %s from %s", name, url)
    with translate_write_errors(destination):
        destination.touch()
    try:
        download_file(url, destination, stop)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"Cannot download {url}: {error}. Check the connection, or fetch the file elsewhere and {offline_hint}."
        ) from error
    return url
