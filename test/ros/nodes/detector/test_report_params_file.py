import html
import re

import pytest

pytest.importorskip("rclpy")

from edgeyolo_ros.cli import main
from fixtures.evaluations import create_spot_color, write_spot_dataset
from fixtures.ros import create_frame, publish_until, unpack_detection
from fixtures.spot_model import create_spot_image, write_with_metadata


def test_node_with_parameters_of_report_publishes_only_true_positives(harness, spot_model, tmp_path):
    classes = ("y", '"a": b=c, <d>', "锥桶")
    model_path = write_with_metadata(spot_model, tmp_path / "m.onnx", classes=classes)
    # The default threshold would miss class 1's object, and report class 2's false positive.
    scores = {(10, 1): 0.2, (30, 1): 0.1, (50, 2): 0.9, (70, 2): 0.6}
    spots = [(column, 20, create_spot_color(class_id, score)) for (column, class_id), score in scores.items()]
    images = {f"{index}.png": (spots, [(10, 20, 1), (50, 20, 2)]) for index in range(30)}
    dataset = write_spot_dataset(tmp_path / "d", images, classes)
    assert main(["eval", str(model_path), "--data", str(dataset.path), "--report", str(tmp_path)]) == 0
    page = (tmp_path / "index.html").read_text("utf-8")
    (tmp_path / "p.yaml").write_text(html.unescape(re.search("<pre.*?>(.*)</pre>", page, re.S)[1]), "utf-8")

    node = harness.start_node("detector", "--params-file", str(tmp_path / "p.yaml"), model=model_path)
    harness.wait_until_running(node)
    publish_until(lambda: harness.results, harness.create_publisher(), create_frame(1, create_spot_image(spots=spots)))
    actual = [(name, round(xyxy[0])) for name, _, xyxy in map(unpack_detection, harness.results[0].detections)]
    assert actual == [(classes[2], 350), (classes[1], 30)]
