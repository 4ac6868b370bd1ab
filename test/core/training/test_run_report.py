import logging
import shutil
import sys

import pytest

pytest.importorskip("faster_coco_eval")
pytest.importorskip("jinja2")

from edgeyolo_core.training import run_report
from edgeyolo_core.training.recipe import Recipe
from fixtures.evaluations import write_spot_dataset
from fixtures.spot_model import RED, write_with_metadata


@pytest.fixture
def write_report(tmp_path, spot_model):
    shutil.copy(spot_model, tmp_path / "best.onnx")
    images = {f"val/{index}.png": ([(10, 10, RED)], [(10, 10, 2)]) for index in range(3)}
    dataset = write_spot_dataset(tmp_path / "d", images)
    dataset.splits["val"] = next(iter(dataset.splits.values()))
    return lambda: run_report.write_run_report(tmp_path, dataset, Recipe(threads=1))


def test_write_run_report_evaluates_limited_image_count_and_logs_path(write_report, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "edgeyolo_core")
    monkeypatch.setattr(run_report, "_MAX_IMAGE_COUNT", 2)
    write_report()
    assert f"Wrote {tmp_path}/report/index.html" in caplog.text
    page = (tmp_path / "report/index.html").read_text("utf-8")
    assert "2 images of the val split" in page
    assert 'id="recall">100.0<' in page


def test_write_run_report_limits_tile_count(write_report, tmp_path, monkeypatch):
    write_with_metadata(tmp_path / "best.onnx", tmp_path / "best.onnx", tile=400)
    # An image of 640x360 has two tiles and the full frame.
    monkeypatch.setattr(run_report, "_MAX_INPUT_COUNT", 6)
    write_report()
    assert "2 images of the val split" in (tmp_path / "report/index.html").read_text("utf-8")


def test_write_run_report_logs_missing_dependency(write_report, caplog, monkeypatch):
    monkeypatch.delitem(sys.modules, "edgeyolo_core.evaluation.report.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    write_report()
    assert "best.onnx is complete, but its report failed: import of jinja2" in caplog.text


def test_write_run_report_does_not_follow_symlink(write_report, tmp_path, caplog):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/index.html").symlink_to(tmp_path / "target")
    write_report()
    assert "index.html is a symbolic link" in caplog.text
    assert not (tmp_path / "target").exists()
