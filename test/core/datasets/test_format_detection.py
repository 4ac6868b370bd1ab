import pytest

from edgeyolo_core import UserError
from edgeyolo_core.datasets.loader import read_dataset
from edgeyolo_core.datasets.training_data import load_training_dataset
from fixtures.datasets import collect_labels, create_coco_content, create_voc_xml, write_files
from fixtures.native_formats import IMAGE_WH, create_label_files, create_labelme_content

FORMAT_NAMES = ["LabelMe", "CVAT for images", "CVAT for video", "MOT", "KITTI", "DOTA"]
FRAMES = [[("cat", (10, 20, 40.5, 60)), ("traffic light", (0, 0, 100, 8))], [], [("cat", (5.25, 6, 7, 80))]]


def write_dataset(directory, format_name, frames=FRAMES, extra_files=()):
    files, images = create_label_files(format_name, frames)
    return write_files(directory, {**files, **dict.fromkeys(images, IMAGE_WH), **dict(extra_files)})


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_native_format_gives_same_boxes_as_coco(tmp_path, format_name):
    labels = [
        {"bbox": [10, 20, 30.5, 40]},
        {"bbox": [0, 0, 100, 8], "category_id": 2},
        {"bbox": [5.25, 6, 1.75, 74], "image_id": 3},
    ]
    names = ["1.jpg", "2.jpg", "3.jpg"]
    content = create_coco_content(labels, [(1, "cat"), (2, "traffic light")], names)
    coco = read_dataset(write_files(tmp_path / "a", {"l.json": content, **dict.fromkeys(names, (100, 100))}))
    dataset = read_dataset(write_dataset(tmp_path / "b", format_name))
    assert (dataset.format, dataset.classes) == (format_name.split()[0], coco.classes)
    assert list(collect_labels(dataset).values()) == list(collect_labels(coco).values())
    assert dataset.problems.errors + dataset.problems.warnings == []


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_holdout_of_native_format_has_gap_beside_training_frames(tmp_path, format_name):
    dataset = load_training_dataset([write_dataset(tmp_path, format_name, FRAMES[:1] * 60)])
    train, val = ([int(name[-10:-4]) for name in collect_labels(dataset, split)] for split in ("train", "val"))
    assert val == list(range(45, 51))
    assert min(abs(first - second) for first in train for second in val) > 2


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_image_without_labels_is_not_background(tmp_path, format_name):
    extra_image = create_label_files(format_name, [*FRAMES, []])[1][-1]
    dataset = read_dataset(write_dataset(tmp_path, format_name, extra_files={extra_image: IMAGE_WH}))
    assert len(dataset.splits["train"]) == 3
    (warning,) = dataset.problems.warnings
    assert extra_image in warning
    assert "not used" in warning


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_labels_without_image_are_an_error(tmp_path, format_name):
    write_dataset(tmp_path, format_name)
    (tmp_path / create_label_files(format_name, FRAMES)[1][-1]).unlink()
    (error,) = read_dataset(tmp_path).problems.errors
    assert "image" in error


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_label_file_symlink_outside_dataset_is_rejected(tmp_path, format_name):
    label_file = write_dataset(tmp_path / "sets/d", format_name) / next(
        iter(create_label_files(format_name, FRAMES)[0])
    )
    label_file.rename(tmp_path / "private")
    label_file.symlink_to(tmp_path / "private")
    with pytest.raises(UserError, match="so it is not opened"):
        read_dataset(tmp_path / "sets/d")


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
@pytest.mark.parametrize("extra_files", [{"classes.txt": "cat"}, {"data.yaml": "train: .\nnames: [cat]"}])
def test_class_list_does_not_turn_native_format_into_yolo(tmp_path, format_name, extra_files):
    dataset = read_dataset(write_dataset(tmp_path, format_name, extra_files=extra_files))
    assert (dataset.format, dataset.problems.errors) == (format_name.split()[0], [])


def test_data_yaml_beside_dota_labels_selects_them(tmp_path):
    write_dataset(tmp_path / "train", "DOTA")
    write_files(tmp_path, {"data.yaml": "train: ../train/images\nnames: [cat]"})
    assert read_dataset(tmp_path / "data.yaml").format == "DOTA"


@pytest.mark.parametrize(
    ("files", "expected_format"),
    [
        ({"l.json": create_coco_content([{"bbox": [1, 2, 3, 4]}])}, "COCO"),
        ({"1.xml": create_voc_xml()}, "Pascal VOC"),
    ],
)
def test_earlier_format_with_boxes_takes_precedence(tmp_path, files, expected_format):
    write_dataset(tmp_path, "MOT", extra_files={**files, "1.jpg": (100, 100), "1.json": create_labelme_content()})
    assert read_dataset(tmp_path).format == expected_format


@pytest.mark.parametrize("labels", [[], [{"bbox": [1, 2, 3, 4]}]])
def test_coco_dataset_warns_about_unused_native_labels(tmp_path, labels):
    files = {"l.json": create_coco_content(labels), "1.jpg": (100, 100)}
    dataset = read_dataset(write_dataset(tmp_path, "LabelMe", extra_files=files))
    assert dataset.format == "COCO"
    assert "has LabelMe labels, which are not used" in dataset.problems.warnings[0]


@pytest.mark.parametrize(
    "row",
    [
        "0 0.1 0.1 0.9 0.1 0.9 0.9 0.1 0.9",
        "0 0 0 1 0 1 1 0.5 1 0 1 0 0.5 0 0.2",
        "1e-05" + " 0" * 14,
        "10,20,5,8,1,4,0,1",
    ],
    ids=["YOLO oriented box", "YOLO polygon", "exponent", "VisDrone"],
)
def test_rows_of_numbers_are_not_kitti_or_dota(tmp_path, row):
    with pytest.raises(UserError, match="no labels in a supported format"):
        read_dataset(write_files(tmp_path, {"labels/1.txt": row, "images/1.jpg": IMAGE_WH}))


@pytest.mark.parametrize(
    ("name", "content", "expected_name"),
    [
        ("p.json", '[{"annotations": [{"result": [{"from_name": "label"}]}]}]', "Label Studio JSON"),
        ("p.csv", "annotation_id,annotator,created_at\n", "Label Studio CSV"),
        ("p.json", '{"1.jpg5": {"regions": [{"shape_attributes": {}}]}}', r"VGG Image Annotator \(VIA\) JSON"),
        ("p.csv", "filename,region_shape_attributes\n", r"VGG Image Annotator \(VIA\) CSV"),
        ("ds/ann/1.jpg.json", '{"objects": [{"classTitle": "cat"}]}', "Supervisely JSON"),
        ("p.json", '{"categories": {"label": {}}, "items": [{"annotations": []}]}' + " " * 70_000, "Datumaro JSON"),
        ("p.json", '[{"annotations": [{"coordinates": {"x": 1}}]}]', "CreateML JSON"),
        ("p.json", '[{"labels": [{"box2d": {}}]}]', "BDD100K"),
        ("a_polygons.json", '{"imgHeight": 8, "objects": []}', "Cityscapes JSON"),
        ("v1.0/object_ann.json", '[{"category_token": "a"}]', "nuImages"),
        ("p.csv", "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\n", "Open Images CSV"),
        ("p.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n", "TensorFlow"),
        ("label_02/0000.txt", "0 1 Car" + " 0" * 14, "KITTI tracking"),
        ("p.tfrecord", b"\x01\xff", "TFRecord"),
        ("export.zip", b"PK", "an archive"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unsupported_format_is_named(tmp_path, name, content, expected_name):
    write_files(tmp_path, {name: content, "1.jpg": IMAGE_WH})
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match=f"{name} is {expected_name}.*, which is not supported. [A-Z]"):
            read_dataset(path)


def test_labelme_xml_is_named_instead_of_only_invalid_voc(tmp_path):
    xml = "<annotation><object><name>cat</name><polygon><pt><x>1</x><y>2</y></pt></polygon></object></annotation>"
    errors = read_dataset(write_files(tmp_path, {"1.xml": xml, "1.jpg": IMAGE_WH})).problems.errors
    assert "is LabelMe XML" in errors[0]


def test_archive_beside_invalid_dataset_is_not_blamed(tmp_path):
    with pytest.raises(UserError, match="must list the classes") as error:
        read_dataset(write_files(tmp_path, {"data.yaml": "train: .", "export.zip": b"PK"}))
    assert "export.zip" not in str(error.value)
