import threading

import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.model_zoo import registry
from edgeyolo_core.model_zoo.registry import KNOWN_MODELS, resolve_checkpoint_path, resolve_model_path
from fixtures.datasets import write_files
from fixtures.interruptions import kill_at_audit_event, limit_file_size, list_file_names

YOLOX_NANO = "data/models/yolox_nano/yolox_nano.onnx"


def test_known_models_have_upstream_release_urls():
    releases = "https://github.com/LSH9832/edgeyolo/releases/download"
    assert len(KNOWN_MODELS) == 13
    assert KNOWN_MODELS["edgeyolo-tiny-lrelu-coco"].url == f"{releases}/v0.0.0/edgeyolo_tiny_lrelu_coco.pth"
    assert KNOWN_MODELS["edgeyolo-s-visdrone"].url == f"{releases}/v0.0.0/edgeyolo_s_visdrone.pth"
    assert KNOWN_MODELS["edgeyolo-visdrone"].url == f"{releases}/v1.0.0/edgeyolo_visdrone.pth"


def test_known_model_is_downloaded_once_with_progress_bar(mirror_server, shared_directory, capfd):
    mirror_server.files["/yolox_nano.onnx"] = (shared_directory / YOLOX_NANO).read_bytes()
    for _ in range(2):
        assert Detector("yolox-nano", backend="onnxruntime").classes[:2] == ("person", "bicycle")
    assert mirror_server.requests == ["/yolox_nano.onnx"]
    assert "yolox_nano.onnx: 100%" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("files", "max_body_bytes", "message"),
    [
        ({}, None, "404.*edgeyolo export yolox_s.onnx --from yolox"),
        ({"/yolox_s.onnx": b"x" * 999}, 500, "closed after 500 of 999 bytes"),
        ({"/yolox_s.onnx": b"<html>Captive portal</html>"}, None, r"http://127.*/yolox_s.onnx is not an ONNX file"),
    ],
)
def test_failed_download_leaves_cache_empty(mirror_server, cache_directory, files, max_body_bytes, message):
    mirror_server.files = files
    mirror_server.max_body_bytes = max_body_bytes
    with pytest.raises(UserError, match=message):
        resolve_model_path("yolox-s")
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]


def test_stop_event_cancels_download(mirror_server):
    mirror_server.files["/yolox_s.onnx"] = b"x"
    stop = threading.Event()
    stop.set()
    with pytest.raises(Cancelled):
        resolve_model_path("yolox-s", stop)


def test_resolve_model_path_suggests_name_for_misspelling():
    with pytest.raises(UserError, match="Did you mean 'yolox-nano'"):
        resolve_model_path("yolox_nano")


def test_download_reports_full_cache_as_write_error(mirror_server, cache_directory):
    mirror_server.files["/yolox_s.onnx"] = bytes(200_000)
    message = f"^Cannot write {cache_directory}/models: File too large. Set EDGEYOLO_CACHE"
    with pytest.raises(UserError, match=message), limit_file_size(100_000):
        resolve_model_path("yolox-s")
    assert list_file_names(cache_directory / "models") == []


def test_resolve_model_path_ignores_and_removes_download_of_killed_process(
    mirror_server, cache_directory, shared_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(cache_directory))
    mirror_server.files["/yolox_nano.onnx"] = (shared_directory / YOLOX_NANO).read_bytes()
    write_files(cache_directory, {"models/older.onnx": "old"})
    kill_at_audit_event("subprocess.Popen", "serve_request", "export", "yolox-nano", "-o", tmp_path / "m.onnx")
    assert len(list(cache_directory.rglob("yolox_nano.onnx"))) == 1
    model_path = resolve_model_path("yolox-nano")
    assert len(mirror_server.requests) == 2
    assert list_file_names(cache_directory) == ["models"]
    assert list_file_names(cache_directory / "models") == ["older.onnx", model_path.name]
    write_files(cache_directory, {"models/.edgeyolo-late.partial/yolox_nano.onnx": "killed after the conversion"})
    assert list_file_names(resolve_model_path("yolox-nano").parent) == ["older.onnx", model_path.name]


@pytest.mark.parametrize("is_truncated", [False, True])
def test_resolve_checkpoint_path_does_not_cache_html_or_truncated_file(mirror_server, is_truncated):
    checkpoint = registry.STARTER_FILE.with_suffix(".pt").read_bytes()
    mirror_server.files["/edgeyolo_coco.pth"] = checkpoint[:99_999] if is_truncated else b"<html>Log in</html>"
    with pytest.raises(UserError, match=r"edgeyolo_coco\.pth is not a PyTorch checkpoint, or is truncated"):
        resolve_checkpoint_path("edgeyolo-coco")
    mirror_server.files["/edgeyolo_coco.pth"] = checkpoint
    assert resolve_checkpoint_path("edgeyolo-coco").read_bytes() == checkpoint
