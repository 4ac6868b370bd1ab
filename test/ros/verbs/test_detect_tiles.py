import cv2
import pytest

from edgeyolo_core.inference.tile_runner import TileRunner
from edgeyolo_core.streams.sinks import write_image
from edgeyolo_ros.cli import main
from fixtures.spot_model import create_spot_image


@pytest.mark.parametrize(
    ("arguments", "expected_counts"), [(["clip.avi"], [2, 0]), (["clip.avi", "--all-tiles"], [2, 2]), (["in"], [2, 2])]
)
def test_detect_skips_tiles_of_video_but_not_directory(spot_model, tmp_path, monkeypatch, arguments, expected_counts):
    monkeypatch.chdir(tmp_path)
    image = create_spot_image((1280, 64), [])
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 25, (1280, 64))
    for name in ("a.png", "b.png"):
        write_image(tmp_path / "in" / name, image)
        writer.write(image)
    writer.release()
    tile_counts = []
    run_tiles = TileRunner.run_tiles

    def run_and_count_tiles(*arguments):
        outputs = run_tiles(*arguments)
        tile_counts.append(len(outputs.candidates))
        return outputs

    monkeypatch.setattr(TileRunner, "run_tiles", run_and_count_tiles)
    assert main(["detect", str(spot_model), *arguments, "--tile", "640", "--backend", "onnxruntime"]) == 0
    assert tile_counts == expected_counts
