from dataclasses import replace

import pytest

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.tuning import search_space
from edgeyolo_core.tuning.search_space import InputLayout, build_search_space

CPU = ["openvino", "onnxruntime"]
GPU = ["tensorrt", *CPU]


@pytest.fixture
def build_space(spot_model, monkeypatch):
    def build(installed=CPU, camera_wh=(1280, 720), settings=None, fit="letterbox", **model_fields):
        monkeypatch.setattr(search_space, "list_installed_backends", lambda: installed)
        model = ModelFile.read(spot_model)
        model = replace(model, info=replace(model.info, fit=fit), **model_fields)
        return build_search_space(model, camera_wh, settings or {})

    return build


@pytest.mark.parametrize(
    ("installed", "precision", "settings", "expected"),
    [
        (CPU, "fp32", {}, (CPU, ["fp32", "int8"])),
        (CPU, "int8", {}, (CPU, ["int8"])),
        (GPU, "fp32", {}, (["tensorrt"], ["fp16", "fp32", "int8"])),
        (GPU, "fp16", {}, (["tensorrt"], ["fp16"])),
        (GPU, "fp32", {"dla_core": 0}, (["tensorrt"], ["fp16"])),
        (GPU, "fp32", {"backend": "openvino", "precision": "int8"}, (["openvino"], ["int8"])),
    ],
)
def test_backends_and_precisions_depend_on_machine_model_and_settings(
    build_space, installed, precision, settings, expected
):
    space = build_space(installed, settings=settings, precision=precision)
    assert (space.backends, space.precisions) == expected


@pytest.mark.parametrize(
    ("camera_wh", "fit", "expected"),
    [
        ((1280, 720), "letterbox", ["160x96", "640x384", "1280x736"]),
        ((240, 320), "letterbox", ["128x160", "480x640", "480x640"]),
        ((640, 360), "stretch", ["160x160", "640x640", "640x640"]),
    ],
)
def test_input_sizes_have_aspect_ratio_of_auto_size(build_space, camera_wh, fit, expected):
    space = build_space(camera_wh=camera_wh, fit=fit)
    sizes = space.layout_series[0]
    assert [layout.input_size for layout in (sizes[0], space.initial_layout, sizes[-1])] == expected
    assert sizes == sorted(sizes)


def test_fixed_size_model_has_one_input_size_and_smallest_tile_of_each_grid(build_space):
    sizes, tiles = build_space(fixed_wh=(640, 640)).layout_series
    assert sizes == [InputLayout(640**2, "640x640", 0)]
    # Two tiles that overlap by 20% cover 1280 px from 712 px, and one covers the height from 720 px.
    assert tiles[0] == InputLayout(3 * 640**2, "auto", 720)


def test_tensorrt_has_fewer_input_sizes_and_one_input_size_for_all_tiles(build_space):
    sizes, tiles = build_space(GPU).layout_series
    assert len(sizes) < 0.6 * len(build_space(CPU).layout_series[0])
    assert {layout.input_size for layout in tiles} == {"640x384"}


def test_fixed_settings_are_not_searched(build_space):
    assert build_space(settings={"input_size": "320x192", "tile": 0}).layout_series == [
        [InputLayout(320 * 192, "320x192", 0)]
    ]
    ((layout,),) = build_space(settings={"tile": 500}).layout_series
    assert (layout.input_size, layout.tile) == ("auto", 500)
    with pytest.raises(UserError, match="fixed at 640x640"):
        build_space(settings={"input_size": "320x192"}, fixed_wh=(640, 640))
