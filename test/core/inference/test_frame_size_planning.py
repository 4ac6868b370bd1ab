import pytest

from edgeyolo_core import Detector
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_core.streams.sources import estimate_size_counts
from fixtures.spot_model import create_spot_image

WIDE, LARGE_WIDE, LANDSCAPE, PORTRAIT = (640, 360), (1280, 720), (640, 480), (480, 640)


@pytest.mark.parametrize(
    ("frame_counts", "expected_shapes"),
    [
        ({WIDE: 1, LARGE_WIDE: 1}, [(1, 384, 640, 3)]),
        ({PORTRAIT: 99, LANDSCAPE: 1, WIDE: 1}, [None]),
        ({PORTRAIT: 99, LANDSCAPE: 1, WIDE: 50, LARGE_WIDE: 50}, [None, (1, 384, 640, 3)]),
        ({PORTRAIT: 100, LANDSCAPE: 200, WIDE: 300}, [None, (1, 480, 640, 3), (1, 384, 640, 3)]),
    ],
)
def test_plan_frame_sizes_loads_static_networks_only_for_frequent_input_sizes(
    spot_model, monkeypatch, frame_counts, expected_shapes
):
    loaded_shapes = []
    with Detector(spot_model, backend="onnxruntime") as detector:
        load_network = detector.backend._load_network
        monkeypatch.setattr(
            detector.backend, "_load_network", lambda shape: loaded_shapes.append(shape) or load_network(shape)
        )
        detector.plan_frame_sizes(frame_counts)
        for size_wh in frame_counts:
            assert detector(create_spot_image(size_wh, cell_size=max(size_wh) // 80)).names == ["red"]
    assert loaded_shapes == expected_shapes


def test_estimate_size_counts_scales_sample_and_skips_unreadable_file(tmp_path):
    write_image(tmp_path / "wide.png", create_spot_image(WIDE))
    write_image(tmp_path / "portrait.png", create_spot_image(PORTRAIT))
    (tmp_path / "empty.png").touch()
    paths = 600 * [tmp_path / "wide.png"] + 300 * [tmp_path / "portrait.png"] + 100 * [tmp_path / "empty.png"]
    assert estimate_size_counts(paths) == {WIDE: 600, PORTRAIT: 300}
