import pytest

from edgeyolo_core import UserError
from edgeyolo_core.model_file.class_name_files import read_class_names
from edgeyolo_core.model_file.class_names import COCO_CLASSES


@pytest.mark.parametrize(
    "text",
    [
        "cône\ntraffic light\n",
        "\ufeffcône\r\ntraffic light",
        "cône\rtraffic light\r",
        "co\u0302ne\ntraffic\tlight",
        "\n cône \n\n\ttraffic\xa0light\n\n",
    ],
)
def test_read_class_names_normalizes_whitespace_and_unicode(tmp_path, text):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_class_names(tmp_path / "names") == ("cône", "traffic light")


@pytest.mark.parametrize("content", ["cône".encode("cp1252"), "行人".encode("gbk")])
def test_read_class_names_rejects_non_unicode_encoding(tmp_path, content):
    (tmp_path / "names").write_bytes(content)
    with pytest.raises(UserError, match="not UTF-8"):
        read_class_names(tmp_path / "names")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("\x1b[2Jcone", "control characters"),
        ("a" * 501, "over 500"),
        ("a\n" * 10_001, "10,001 classes"),
    ],
    ids=range(4),
)
def test_read_class_names_rejects_invalid_list(tmp_path, text, message):
    (tmp_path / "names").write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_names(tmp_path / "names")


def test_coco_classes_are_in_category_id_order(shared_directory):
    assert read_class_names(shared_directory / "data/models/yolox_nano/classes.txt") == COCO_CLASSES


def test_read_class_names_rejects_yaml_file(tmp_path):
    (tmp_path / "data.YAML").write_text("names: [walker]")
    with pytest.raises(UserError, match="is not a plain-text list"):
        read_class_names(tmp_path / "data.YAML")
