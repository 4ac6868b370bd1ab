"""The parameter file parser, compared with real rcl and rclpy."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeyolo_core import UserError
from edgeyolo_ros.common.rcl_yaml import read_sections, select_parameters
from fixtures.rcl_parameters import open_rclpy_reader

SCALARS = [
    *[
        "y",
        "N",
        "Yes",
        "oFF",
        "ON",
        "tRUE",
        "'true'",
        '"5"',
        "!!str 5",
        "!!int '5'",
        "!!float 5",
        "&anchor 5",
        "~",
        "null",
    ],
    *["0", "-0", "+7", "010", "08", "0x1F", "-0X1f", "0x", "0o7", "0b1", "1_000", "640x384", "0x64", "''"],
    *["9223372036854775807", "9223372036854775808", "-9223372036854775808", "1.", ".5", "1e3", "1E-2", "1e", "1e999"],
    *["1e-999", "0e999", "0x1.8p1", "inf", "-Infinity", "nan", ".NaN", "-.inf", ".iNF", "-.nan", "2020-01-02", "é a"],
    *["'a\tb'", "a#b", r'"a\0b"', "٣"],
]
FILES = [
    "detector: {RP: {a: 1}}\n/**: {RP: {a: 2}}",
    "/robot/detector: {RP: {a: 1}}\n/**: {RP: {a: 2}}\n/robot/detector: {RP: {a: 3, b: 4}}",
    "/robot/detector: {RP: {a: 1}}\n/**: {RP: {a: 2}}\nrobot/detector: {RP: {a: 3}}",
    "/**: {RP: {a: 1}}\n/**: {RP: {b: 2}}",
    "/**: {RP: {a: 1, a: 2, b: 1, b: 2.5, c: x, c: false, d: [x], d: [], e: [x], e: [y1, z]}}",
    "/**: {RP: {a: 1}}\n---\n/**: {RP: {b: 2}}\n...\n---\nother: {RP: {c: 3}}",
    "robot: {other: {RP: {a: 1}}, detector: {RP: {a: 2}}}",
    "/: {robot: {detector: {RP: {a: 1}}}}",
    "/robot/: {detector: {RP: {a: 1}}}",
    "/**: {detector: {RP: {a: 1}}}\n/*: {RP: {b: 1}}\n/*/*: {RP: {c: 1}}\n/robot/**: {RP: {d: 1}}",
    "/**: {RP: {a: {b: {c: 1}, d: 2}, e.f: 3, g: [[1, 2]]}}",
    "/**: {RP_more: {a: 1}}",
    "/**: {RP: {}}",
    "/**: &unused {RP: {<<: {a: 1}}}",
    "/**:\n  RP:\n    a: |-\n      5\n    b: >\n      two\n      lines\n    c:\n    - 1\n    - 2\n    ? d\n    : 3",
    "\ufeff%YAML 1.1\r\n---\r\n/**:\r\n  RP:\r\n    a:\t1\t# comment\r\n",
    "/**:\n  RP:\n    a: 1:30",
    "# only a comment\n",
]
REJECTED_FILES = ["/**: {RP: {a: &x 1, b: *x}}", "/**: {RP: {a: [1, 2.0]}}", "/**: {RP: {a: }}", "RP: {a: 1}", "a: 1"]


@pytest.fixture(scope="module")
def read_with_rclpy():
    with open_rclpy_reader("detector", "/robot") as read_parameters:
        yield read_parameters


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rcl_yaml") / "parameters.yaml"

    def write_file(text, encoding="utf-8"):
        path.write_bytes(text.replace("RP", "ros__parameters").encode(encoding))
        return path

    return write_file


def assert_same_values(path, read_with_rclpy):
    actual = select_parameters(read_sections(path), "/robot/detector", os.environ.get("ROS_DISTRO", ""))
    # repr distinguishes 1, 1.0 and True, and equates NaNs.
    assert repr(sorted(actual.items())) == repr(sorted(read_with_rclpy(path).items()))


def test_rcl_yaml_scalar_types_match_rclpy(write_file, read_with_rclpy):
    lines = [f"    p{index}: {scalar}\n    list{index}: [{scalar}]\n" for index, scalar in enumerate(SCALARS)]
    assert_same_values(write_file(f"/**:\n  RP:\n{''.join(lines)}"), read_with_rclpy)


@pytest.mark.parametrize("text", FILES)
def test_rcl_yaml_file_structure_matches_rclpy(write_file, read_with_rclpy, text):
    assert_same_values(write_file(text), read_with_rclpy)


def test_rcl_yaml_matches_rclpy_on_utf16_file(write_file, read_with_rclpy):
    assert_same_values(write_file("/**: {RP: {a: é}}", "utf-16"), read_with_rclpy)


@pytest.mark.parametrize("text", REJECTED_FILES)
def test_read_sections_rejects_file_that_rclpy_rejects(write_file, read_with_rclpy, text):
    path = write_file(text)
    with pytest.raises(Exception, match="parse"):
        read_with_rclpy(path)
    with pytest.raises(UserError, match="line 1"):
        read_sections(path)


PATTERNS = ["/**", "/*", "/**/detector", "/*/detector", "detector", "/robot/detector", "robot/detector", "/robot/other"]
VALUES = st.sampled_from(SCALARS) | st.sampled_from(SCALARS).map("[{}]".format) | st.just("[]")
ENTRIES = st.lists(st.tuples(st.sampled_from("ab"), VALUES).map(": ".join), min_size=1, max_size=4).map(", ".join)
SECTIONS = st.builds(
    "{}: {{RP: {{{}}}}}\n{}".format, st.sampled_from(PATTERNS), ENTRIES, st.sampled_from(["", "...\n"])
)


@settings(max_examples=settings.default.max_examples // 3)
@given(st.lists(SECTIONS, min_size=1, max_size=5))
def test_rcl_yaml_matches_rclpy_on_generated_files(write_file, read_with_rclpy, sections):
    text = "".join(sections).rstrip(".\n").replace("...", "---")
    assert_same_values(write_file(text), read_with_rclpy)
