"""Uses only the DejaVu fonts, which cover Latin, Greek, Cyrillic, Arabic and Hebrew, but not CJK or Thai."""

import subprocess
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
from PIL import features

from edgeyolo_core import Detections
from edgeyolo_core.visualization import text_rendering
from edgeyolo_core.visualization.annotation import annotate
from edgeyolo_core.visualization.labels import render_name_patch
from edgeyolo_core.visualization.text_rendering import render_text


@pytest.fixture(autouse=True)
def _dejavu_font_config(tmp_path, monkeypatch):
    file = Path(subprocess.check_output(["fc-match", "--format", "%{file}", "DejaVu Sans"], text=True))
    assert file.name == "DejaVuSans.ttf", "These tests need fonts-dejavu-core."
    (tmp_path / "fonts").mkdir()
    for name in ("DejaVuSans.ttf", "DejaVuSerif.ttf"):
        (tmp_path / "fonts" / name).symlink_to(file.with_name(name))
    preference = "<alias><family>sans-serif</family><prefer><family>DejaVu Sans</family></prefer></alias>"
    configuration = f"<fontconfig><dir>{tmp_path}/fonts</dir><cachedir>{tmp_path}</cachedir>{preference}</fontconfig>"
    (tmp_path / "fonts.conf").write_text(configuration)
    monkeypatch.setenv("FONTCONFIG_FILE", str(tmp_path / "fonts.conf"))
    monkeypatch.setattr(text_rendering, "_reported_packages", set())
    for cached_function in (render_text, text_rendering._match_font, render_name_patch):
        cached_function.cache_clear()
    yield
    for cached_function in (render_text, text_rendering._match_font, render_name_patch):
        cached_function.cache_clear()


def draw_label(name, class_id=0, box=(20, 40, 200, 90), size_wh=(300, 100)):
    detections = Detections(np.float32([box]), np.float32([0.9]), np.array([class_id]), (name,) * (class_id + 1))
    return annotate(np.full((*size_wh[::-1], 3), 200, np.uint8), detections)


def render_alpha(text):
    return render_text(text, 40).alpha


def find_relative_offset(letter, text):
    """Return the horizontal position of `letter` in the rendered `text`, from 0 (left) to 1 (right)."""
    scores = cv2.matchTemplate(np.pad(render_alpha(text), 1), render_alpha(letter), cv2.TM_CCOEFF_NORMED).max(0)
    assert scores.max() > 0.85
    return scores.argmax() / len(scores)


@pytest.mark.parametrize("names", [("côte", "côté"), ("γάτα", "άλογ"), ("пёс", "кит"), ("כלב", "חתול"), ("كلب", "جمل")])
def test_label_renders_non_ascii_names(names, caplog):
    for name in names:
        # The text is black on the class color, whose brightest channel is 255.
        text_mask = 255 - draw_label(name)[:39, 20:].max(2)
        assert cv2.matchTemplate(text_mask, render_text(name, 15).alpha, cv2.TM_CCOEFF_NORMED).max() > 0.95
    assert (draw_label(names[0]) != draw_label(names[1])).any()
    assert not caplog.text


def test_label_is_identical_for_nfc_and_nfd():
    assert np.array_equal(draw_label(unicodedata.normalize("NFD", "cône")), draw_label("cône"))


def test_render_text_follows_script_direction():
    assert find_relative_offset("Ж", "Жук") < 0.1
    assert find_relative_offset("ש", "שלום") > 0.9


def test_render_text_joins_arabic_letters():
    assert cv2.connectedComponents((render_alpha("محمل") > 100).astype(np.uint8))[0] - 1 == 1


@pytest.mark.parametrize("separator", [" ", ""])
def test_render_text_combines_fonts_in_script_direction(separator):
    serif_only = "\N{MATHEMATICAL ITALIC CAPITAL A}"
    text = separator.join(["שלום", serif_only])
    assert find_relative_offset("ש", text) > 0.9
    assert find_relative_offset(serif_only, text) < 0.1
    assert find_relative_offset(serif_only, text[::-1]) < 0.1


def test_non_ascii_label_fits_in_corner_and_is_clipped_by_tiny_image():
    def count_text_pixels(box):
        return (255 - draw_label("Ёжик", box=box).max(2).astype(int) > 100).sum()

    assert count_text_pixels((240, 0, 300, 60)) == count_text_pixels((20, 40, 200, 90)) > 50
    for size_wh in ((1, 1), (9, 300), (300, 9)):
        assert draw_label("Ёжик", box=(0, 0, *size_wh), size_wh=size_wh).shape == (*size_wh[::-1], 3)


@pytest.mark.parametrize(("names", "package"), [("猫犬", "fonts-noto-cjk"), (("แมว", "कार"), "fonts-noto-core")])
def test_label_falls_back_to_class_id_and_logs_font_package_once(names, package, caplog):
    for class_id, name in enumerate(names):
        assert np.array_equal(draw_label(name, class_id), draw_label(f"class {class_id}", class_id))
    (line,) = caplog.messages
    assert f"`apt install {package}`" in line


def test_label_falls_back_to_unaccented_name_without_fontconfig(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    assert np.array_equal(draw_label("cône", 2), draw_label("cone (2)", 2))
    assert "`apt install fontconfig fonts-noto-core`" in caplog.text


def test_label_falls_back_to_class_id_without_pillow(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert np.array_equal(draw_label("пёс"), draw_label("class 0"))
    assert "`apt install python3-pil`" in caplog.text


def test_label_falls_back_to_class_id_if_shaping_is_unavailable(monkeypatch, caplog):
    monkeypatch.setattr(features, "check", lambda _: False)
    assert render_text("пёс", 15)
    assert np.array_equal(draw_label("كلب"), draw_label("class 0"))
    assert "`apt install libraqm0`" in caplog.text


def test_ascii_label_needs_no_font_query(monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    assert draw_label("cone").min() < 50


def test_render_text_returns_none_if_font_cannot_be_loaded(tmp_path, caplog):
    assert render_text("été", 20) is not None
    for font in (tmp_path / "fonts").iterdir():
        font.unlink()
    assert render_text("été", 21) is None
    assert "cannot load its font" in caplog.text


def test_render_text_queries_fontconfig_once_per_name(monkeypatch):
    run = mock.Mock(wraps=subprocess.run)
    monkeypatch.setattr(subprocess, "run", run)
    assert render_text("cône 2", 15)
    assert render_text("cône 2", 30)
    assert run.call_count == 1
