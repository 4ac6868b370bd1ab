import base64
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import cv2
import numpy as np
import pytest

pytest.importorskip("faster_coco_eval")
pytest.importorskip("jinja2")

from edgeyolo_core import Detector
from edgeyolo_core.datasets.origin import format_origin
from edgeyolo_ros.cli import main
from edgeyolo_ros.common.rcl_yaml import read_sections
from fixtures.evaluations import count_with_pycocotools, create_spot_color, write_spot_dataset
from fixtures.spot_model import RED, write_with_metadata

BLUE_ID, GREEN_ID, RED_ID = range(3)


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class PageParser(HTMLParser):
    """Builds an ElementTree, and fails on unbalanced tags."""

    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()
        self.handle_data = self.builder.data

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag == "meta":
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag


def run_report(model, *options):
    """Return the JSON output and the page of `eval` on the dataset d."""
    arguments = ["eval", str(model), "--data", "d", "--json", "s.json", "--report", "r", "--threads", "1", *options]
    assert main(arguments) == 0
    parser = PageParser()
    parser.feed(Path("r/index.html").read_text("utf-8"))
    return json.loads(Path("s.json").read_text()), parser.builder.close()


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def read_table(page, table_id):
    return [[get_text(cell) for cell in row] for row in page.findall(f".//table[@id='{table_id}']/tbody/tr")]


def read_parameters(page):
    Path("params.yaml").write_text(page.find(".//pre").text, "utf-8")
    (parameters,) = read_sections(Path("params.yaml")).values()
    return parameters


def list_caveats(page):
    return [get_text(element) for element in page.findall(".//p[@class='caveat']")]


def test_report_shows_counts_of_known_scene(spot_model, capsys):
    strong_red, weak_red, strong_blue = (create_spot_color(*pair) for pair in ((2, 0.9), (2, 0.4), (0, 0.9)))
    labels = [(10, 10, RED_ID), (40, 10, RED_ID), (60, 30, RED_ID)]
    images = {
        "correct.png": ([(10, 10, strong_red), (40, 30, weak_red)], labels[:1]),
        "errors.png": ([(10, 10, strong_red), (40, 10, strong_blue)], labels),
        "background.png": ([(20, 20, strong_red), (40, 30, weak_red), (60, 10, weak_red)], []),
    }
    write_spot_dataset(Path("d"), images)
    summary, page = run_report(spot_model)

    ((name, threshold),) = summary["recommended_thresholds"].items()
    assert (name, threshold) == ("red", pytest.approx(0.65, abs=0.02))
    assert read_parameters(page) == {"score_threshold": 0.25, "class_thresholds": [f"red={threshold}"]}
    assert "detector.launch.py model:=MODEL params_file:=" in get_text(page)
    assert [get_text(page.find(f".//*[@id='{key}']")) for key in ("precision", "recall", "f1")] == ["50.0"] * 3
    assert read_table(page, "classes")[0][:9] == ["red", str(threshold), "66.7", "50.0", "57.1", "40.0", "4", "2", "1"]
    assert read_table(page, "matrix") == [["background", "", "1", ""], ["red", "1", "2", "1"], ["blue", "", "", ""]]
    assert [row[1] for row in read_table(page, "histogram")] == ["1", "2", "0", "0", "0", "0", "0"]
    assert [row[1] for row in read_table(page, "size-table")] == ["0", "4", "0"]
    assert "Of 1 background image, 1 had a detection." in get_text(page)
    assert [caveat.partition(": ")[2] for caveat in list_caveats(page)] == ["red", "blue, green"]
    worst, second_worst = page.findall(".//section[@class='image']")
    assert get_text(worst).startswith("errors.png Missed: 2 red. False positives: 1 blue.")
    assert get_text(second_worst).startswith("background.png")
    boxes = [[(box.get("class"), float(box.get("x"))) for box in panel.iter("rect")] for panel in worst.iter("figure")]
    assert boxes == [[("correct", 30), ("missed", 270), ("missed", 430)], [("correct", 30), ("false", 270)]]
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [str(threshold), "66.7", "50.0"] in [line[-3:] for line in lines if line[:1] == ["red"]]


@pytest.mark.parametrize(
    "options",
    [(), ("--tile", "320"), ("--agnostic-nms", "--nms-iou", "0.3"), ("--score", "0.9", "--max-detections", "2")],
    ids=["defaults", "tiles", "NMS flags", "mAP flags"],
)
def test_report_counts_equal_detector_with_its_parameters(spot_model, options):
    pytest.importorskip("pycocotools")
    random = np.random.default_rng(0)
    images = {}
    for index in range(3):
        cells = random.integers((8, 4, 0), (72, 40, 3), (60, 3)).tolist()
        # The first 20 spots are objects, and have higher scores on average.
        scores = np.concatenate([random.uniform(0.3, 0.97, 20), random.uniform(0.02, 0.6, 40)])
        spots = [(column, row, create_spot_color(name, score)) for (column, row, name), score in zip(cells, scores)]
        images[f"{index}.png"] = (spots, cells[:20])
    write_spot_dataset(Path("d"), images)
    summary, page = run_report(spot_model, "--size", "640x384", *options)

    parameters = read_parameters(page)
    assert parameters.get("nms_iou") == (0.3 if "--nms-iou" in options else None)
    results = []
    with Detector(spot_model, threads=1, **parameters) as detector:
        for image_id, name in enumerate(images, 1):
            detections = detector(cv2.imread(f"d/{name}"))
            for class_id, score, xyxy in zip(detections.class_id, detections.score, detections.xyxy):
                bbox = [*xyxy[:2], *(xyxy[2:] - xyxy[:2])]
                results.append({"image_id": image_id, "category_id": class_id, "score": score, "bbox": bbox})
    expected = list(count_with_pycocotools("d/labels.json", results).values())
    assert [(item["true_positives"], item["false_positives"]) for item in summary["by_class"]] == expected
    true_count, false_count = np.sum(expected, 0)
    assert get_text(page.find(".//*[@id='precision']")) == f"{100 * true_count / (true_count + false_count):.1f}"
    assert get_text(page.find(".//*[@id='recall']")) == f"{100 * true_count / 60:.1f}"


@pytest.mark.parametrize("options", [(), ("--agnostic-nms",)])
def test_report_raises_max_detections_that_would_truncate_image(spot_model, options):
    cells = [(column, row) for column in range(8, 148, 7) for row in range(4, 68, 4)]
    images = {"1.png": ([(*cell, RED) for cell in cells], [(*cell, RED_ID) for cell in cells])}
    write_spot_dataset(Path("d"), images, size_wh=(1216, 576))
    summary, page = run_report(spot_model, "--size", "1216x576", *options)
    assert read_parameters(page)["max_detections"] == 2 * 320
    assert summary["by_class"][RED_ID]["true_positives"] == 320
    # The default limit is 300.
    assert get_text(page.find(".//*[@id='recall']/..")).endswith("100.093.8 at the default")


@pytest.mark.parametrize(("options", "expected_tile"), [((), 320), (("--tile", "0"), 0)])
def test_report_states_tile_of_model_trained_for_tiles(spot_model, options, expected_tile):
    write_spot_dataset(Path("d"), {"1.png": ([], [])})
    _, page = run_report(write_with_metadata(spot_model, "m.onnx", tile=320), *options)
    assert read_parameters(page)["tile"] == expected_tile


def test_report_keeps_names_as_text_and_references_no_url(spot_model):
    classes = ("</title></pre><script>alert(1)</script>", '"a\' onload="x" $x$ {{ 1 }} &amp; # b=c', "锥桶 קונוס")
    file_name = "<img src=x onerror='y'>\"&lt;.png"
    model = write_with_metadata(spot_model, Path("<b>.onnx"), classes=classes)
    labels = [(10, 10, BLUE_ID), (30, 10, GREEN_ID), (50, 10, RED_ID)]
    write_spot_dataset(Path("d"), {file_name: ([(50, 10, RED)], labels)}, classes, description="Model-labelled by <u>")
    summary, page = run_report(model)

    assert [row[0] for row in read_table(page, "classes")] == list(classes)
    assert get_text(page.find(".//section[@class='image']/h3")) == file_name
    assert get_text(page.find(".//h1")) == "<b>.onnx on d"
    assert list_caveats(page)[0].endswith("The dataset says: Model-labelled by <u>")
    with Detector(model, threads=1, **read_parameters(page)) as detector:
        assert dict(detector.postprocess_settings.class_thresholds) == summary["recommended_thresholds"]
    assert list(summary["recommended_thresholds"]) == list(classes)
    assert not {element.tag for element in page.iter()} & {"script", "img", "u", "link"}
    assert not {name for element in page.iter() for name in element.attrib} & {"src", "onload", "onerror"}
    assert {element.get("href")[:1] for element in page.iterfind(".//*[@href]")} == {"#", "d"}


def test_report_warns_of_no_detections_and_no_background_images(spot_model):
    write_spot_dataset(Path("d"), {"1.png": ([], [(10, 10, 0)] * 30)}, ("RED",))
    summary, page = run_report(spot_model)
    assert summary["recommended_thresholds"] == {"red": 0.25}
    assert [caveat[:24] for caveat in list_caveats(page)] == ["The model finds none of ", "No background images wer"]
    assert read_table(page, "classes")[0][:5] == ["RED", "0.25", "-", "0.0", "0.0"]
    assert "which were not evaluated: blue, green." in get_text(page)


def test_report_warns_of_low_f1_and_of_training_images(spot_model):
    dataset = write_spot_dataset(
        Path("d"), {"1.png": ([(10, 10, RED)], [(10, 10, 0)] * 30), "2.png": ([], [])}, ["red"]
    )
    _, page = run_report(
        write_with_metadata(spot_model, "m.onnx", origin=format_origin("x", dataset)), "--split", "train"
    )
    assert [caveat[:21] for caveat in list_caveats(page)] == ["F1 is under 30% even ", "The model was trained"]


def test_report_counts_false_positives_in_dataset_without_objects(spot_model):
    write_spot_dataset(Path("d"), {"1.png": ([(10, 10, RED)], []), "2.png": ([], [])})
    summary, page = run_report(spot_model)
    assert summary["recommended_thresholds"] == {}
    assert "Of 2 background images, 1 had a detection." in get_text(page)


def test_report_magnifies_small_errors(spot_model):
    write_spot_dataset(Path("d"), {"1.png": ([(450, 40, RED)], [(450, 40, RED_ID)])}, size_wh=(4000, 400))
    _, page = run_report(spot_model)
    full_view, zoom_view = page.iter("image")
    assert [full_view.get("width"), zoom_view.get("x"), zoom_view.get("width")] == ["4000", "2400", "1600"]
    jpeg = base64.b64decode(zoom_view.get("href").partition(",")[2])
    red_channel = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)[..., 2]
    assert red_channel.max(0).argmax() == pytest.approx((3604 - 2400) / 2, abs=3)


@pytest.mark.parametrize(("directory", "message"), [("d/report", "is in the dataset"), ("file", "Not a directory")])
def test_eval_rejects_report_directory_before_inference(spot_model, capsys, directory, message):
    write_spot_dataset(Path("d"), {"1.png": ([], [])})
    Path("file").touch()
    assert main(["eval", str(spot_model), "--data", "d", "--report", directory]) == 1
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


def test_report_backs_up_only_foreign_index_file(spot_model):
    write_spot_dataset(Path("d"), {"1.png": ([], [])})
    Path("r").mkdir()
    Path("r/index.html").write_text("home page")
    run_report(spot_model)
    run_report(spot_model)
    assert [path.read_text() for path in Path("r").glob("*.bak")] == ["home page"]
