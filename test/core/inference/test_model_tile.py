"""The tile size that a model file records."""

import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.tuning.search_space import build_search_space
from fixtures.blob_detector import create_blob_detector
from fixtures.spot_model import create_spot_image, write_with_metadata


@pytest.fixture
def tiled_model(spot_model, tmp_path):
    return write_with_metadata(spot_model, tmp_path / "tiled.onnx", tile=700)


@pytest.mark.parametrize(
    ("model_tile", "settings", "expected_tile", "expected_batch"),
    [
        (700, {}, 700, 4),
        (700, {"tile": 0}, 0, 2),
        (700, {"tile": 320}, 320, 4),
        (700, {"fallback_tile": 640}, 700, 4),
        (0, {"fallback_tile": 640}, 640, 4),
        (0, {"fallback_tile": 640, "tile": 0}, 0, 2),
        (0, {}, 0, 2),
    ],
)
def test_detector_resolves_tile_before_batch(spot_model, tmp_path, model_tile, settings, expected_tile, expected_batch):
    path = write_with_metadata(spot_model, tmp_path / "m.onnx", tile=model_tile)
    with Detector(path, backend="onnxruntime", camera_count=2, **settings) as detector:
        assert (detector.backend_settings.tile, detector.backend_settings.batch) == (expected_tile, expected_batch)


@pytest.mark.parametrize(("tile", "expected_count"), [(-1, 1), (0, 0)])
def test_model_tile_finds_object_that_full_frame_misses(tiled_model, tile, expected_count):
    image = create_spot_image((1920, 1080), [(50, 50, (255, 255, 255))], 14)
    assert len(create_blob_detector(tiled_model, tile=tile)(image)) == expected_count


def test_export_keeps_tile_of_model_file(tiled_model, tmp_path):
    convert_model(tiled_model, tmp_path / "renamed.onnx", classes=("a", "b", "c"))
    assert ModelFile.read(tmp_path / "renamed.onnx").info.tile == 700


@pytest.mark.parametrize("tile", [-1, 16, pytest.param(10**400, id="huge"), "640", True, None])
def test_model_file_with_invalid_tile_is_rejected(spot_model, tmp_path, tile):
    with pytest.raises(UserError, match=r"tile is .*, but must be 0, or an integer from 32"):
        ModelFile.read(write_with_metadata(spot_model, tmp_path / "m.onnx", tile=tile))


@pytest.mark.parametrize(
    ("camera_wh", "settings", "expected_tile"),
    [((1920, 1080), {}, 700), ((1920, 1080), {"tile": -1}, 700), ((1920, 1080), {"tile": 0}, 0), ((640, 480), {}, 0)],
)
def test_tuning_starts_at_model_tile(tiled_model, camera_wh, settings, expected_tile):
    space = build_search_space(ModelFile.read(tiled_model), camera_wh, {"backend": "onnxruntime", **settings})
    assert space.initial_layout.tile == expected_tile
    assert any(space.initial_layout in layouts for layouts in space.layout_series)
