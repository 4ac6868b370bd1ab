import numpy as np
import pytest
from hypothesis import given

pytest.importorskip("rclpy")

from edgeyolo_core import UserError
from edgeyolo_ros.nodes.common.camera_info_publisher import read_calibration
from fixtures.text_mutations import generate_corrupt_bytes

COEFFICIENTS_YAML = "[0.1, 1e-3, 0., 0, 0]"
CALIBRATION_YAML = f"""image_width: 64
image_height: 48
camera_matrix: {{data: [50, 0, 32, 0, 51.5, 24, 0, 0, 1]}}
distortion_coefficients:
  data: {COEFFICIENTS_YAML}
rectification_matrix: {{data: [1, 0, 0, 0, 1, 0, 0, 0, 1]}}
projection_matrix: {{data: [50, 0, 32, 0, 0, 51.5, 24, 0, 0, 0, 1, 0]}}
"""


def read_calibration_bytes(directory, content):
    path = directory / "ma caméra.YAML"
    path.write_bytes(content)
    return read_calibration(str(path))


def test_read_calibration_accepts_bom_crlf_tabs_and_blank_lines(tmp_path):
    text = "\ufeff" + CALIBRATION_YAML.replace(": ", ":\t").replace("\n", "\r\n \r\n")
    camera_info = read_calibration_bytes(tmp_path, text.encode())
    assert (camera_info.width, camera_info.k[4], list(camera_info.d)) == (64, 51.5, [0.1, 0.001, 0, 0, 0])


@pytest.mark.parametrize("coefficient_count", [4, 5, 8, 12, 14])
def test_read_calibration_reads_all_coefficients_regardless_of_cols(tmp_path, coefficient_count):
    coefficients = [index / 100 for index in range(1, coefficient_count + 1)]
    text = CALIBRATION_YAML.replace(COEFFICIENTS_YAML, f"{coefficients}\n  cols: 8")
    camera_info = read_calibration_bytes(tmp_path, text.encode())
    assert (camera_info.distortion_model, list(camera_info.d)) == ("plumb_bob", coefficients)


@pytest.mark.parametrize("data", ["[.nan]", "[inf]", "'12345'", "[[1]]"])
def test_read_calibration_rejects_coefficients_that_are_not_finite_numbers(tmp_path, data):
    with pytest.raises(UserError, match="distortion_coefficients is missing or malformed"):
        read_calibration_bytes(tmp_path, CALIBRATION_YAML.replace(COEFFICIENTS_YAML, data).encode())


@given(generate_corrupt_bytes(CALIBRATION_YAML))
def test_read_calibration_returns_finite_values_or_raises_user_error(tmp_path_factory, content):
    try:
        camera_info = read_calibration_bytes(tmp_path_factory.getbasetemp(), content)
    except UserError:
        return
    assert np.isfinite([*camera_info.k, *camera_info.d, *camera_info.r, *camera_info.p]).all()
