import pytest
from hypothesis import given

from edgeyolo_core import UserError
from edgeyolo_core.common.detector_settings import BackendSettings
from edgeyolo_ros.common.camera_names import CameraNamespaceSettings
from edgeyolo_ros.common.params_file import check_params_files, read_engine_parameters
from fixtures.text_mutations import generate_corrupt_bytes

PARAMS_YAML = "/**:\n  ros__parameters:\n    model: mes modèles/a.onnx\n    tile: 320\n    cameras: [front, rear]\n"


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{PARAMS_YAML}",
        PARAMS_YAML.replace("\n", "\r\n\r\n"),
        PARAMS_YAML.replace(": ", ":\t").replace("\n", "\t\n"),
    ],
)
def test_read_engine_parameters_accepts_bom_crlf_and_tabs(tmp_path, text):
    (tmp_path / "P.YML").write_bytes(text.encode())
    expected = {"model": "mes modèles/a.onnx", "tile": 320, "cameras": ["front", "rear"]}
    assert read_engine_parameters(tmp_path / "P.YML", None) == expected
    check_params_files(["--ros-args", "--params-file", str(tmp_path / "P.YML"), "--params-file", "absent"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PARAMS_YAML.replace("  ", "\t").encode(), "line 2: it is indented with a tab"),
        (f"{PARAMS_YAML}\t\n".encode(), "line 6: it is indented with a tab"),
        (f"{PARAMS_YAML}    a: &size 1\n    b: *size\n".encode(), r"line 7: ROS does not support the alias \*size"),
        (f"{PARAMS_YAML}    classes: [car, 7]\n".encode(), "line 6: classes mixes the types of 'car' and 7"),
        (f"{PARAMS_YAML}    classes:\n".encode(), "line 6: classes has no value"),
        (f"{PARAMS_YAML}    a: {'[' * 60}{']' * 60}".encode(), "line 6: the nesting depth exceeds 50"),
        (PARAMS_YAML.replace("model: ", "model:\xa0").encode(), "no-break space"),
        (PARAMS_YAML.encode("cp1252"), "not UTF-8"),
    ],
)
def test_check_params_files_reports_cause_of_parse_failure(tmp_path, content, message):
    (tmp_path / "p.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        check_params_files(["--ros-args", "--params-file", str(tmp_path / "p.yaml")])


@pytest.mark.parametrize(
    ("distro", "expected_tile", "has_warning"), [("foxy", 320, False), ("humble", 640, False), ("", 640, True)]
)
def test_wildcard_precedence_follows_ros_distro(tmp_path, monkeypatch, caplog, distro, expected_tile, has_warning):
    monkeypatch.setenv("ROS_DISTRO", distro)
    (tmp_path / "p.yaml").write_text("detector: {ros__parameters: {tile: 320}}\n/**: {ros__parameters: {tile: 640}}")
    assert read_engine_parameters(tmp_path / "p.yaml", None) == {"tile": expected_tile}
    assert ("ROS_DISTRO=foxy" in caplog.text) == has_warning


def test_read_engine_parameters_converts_model_value_like_node(tmp_path):
    (tmp_path / "p.yaml").write_text("/**: {ros__parameters: {model: 010}}")
    assert read_engine_parameters(tmp_path / "p.yaml", None) == {"model": "8"}
    (tmp_path / "p.yaml").write_text("/**: {ros__parameters: {model: 1e3}}")
    with pytest.raises(UserError, match=r"model is 1000\.0, but must be a string"):
        read_engine_parameters(tmp_path / "p.yaml", None)


def test_explicit_node_without_section_gets_defaults(tmp_path):
    (tmp_path / "p.yaml").write_text("camera: {ros__parameters: {rate_hz: 5}}")
    assert read_engine_parameters(tmp_path / "p.yaml", "detector") == {}


@given(
    generate_corrupt_bytes(
        PARAMS_YAML + "rover:\n  detector: {ros__parameters: {tile_overlap: 0.3, input_size: 64x64}}\n"
    )
)
def test_corrupt_params_file_gives_valid_settings_or_user_error(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "any_parameters.yaml"
    file.write_bytes(content)
    try:
        values = read_engine_parameters(file, None)
        model = values.pop("model", "")
        cameras = CameraNamespaceSettings(values.pop("cameras", ()))
        backend_settings = BackendSettings(**values).resolve_batch_size(len(cameras.namespaces))
    except UserError:
        return
    assert "\0" not in model
    assert type(backend_settings.tile) is int
    assert backend_settings.batch > 0
