"""The backends, precisions, input sizes and tile sizes that tuning can select for one model and camera."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Iterable, Mapping

from edgeyolo_core.backends.registry import BACKENDS, CPU_BACKENDS, list_installed_backends
from edgeyolo_core.common.detector_settings import NO_DLA, BackendSettings
from edgeyolo_core.common.errors import BadFrame
from edgeyolo_core.imaging.letterbox import compute_adaptive_input_wh
from edgeyolo_core.inference.tile_runner import list_input_sizes
from edgeyolo_core.model_file.format import ModelFile

# The minimum ratio of the pixel counts of adjacent layouts. It is larger if each layout needs an engine build.
_MIN_PIXEL_RATIO = 1.08
_MIN_ENGINE_PIXEL_RATIO = 1.25
# The smallest input and the smallest tile, as fractions of the long side of the model's default input.
_MIN_INPUT_FRACTION = 0.25
_MIN_TILE_FRACTION = 0.5
_TILE_SIZE_STEP = 8


@dataclass(frozen=True, order=True)
class InputLayout:
    """The division of a camera frame into network inputs.

    Attributes:
        pixel_count: The total number of input pixels per frame, to which the inference time is roughly proportional.
        input_size: The `input_size` setting.
        tile: The `tile` setting.
    """

    pixel_count: int
    input_size: str
    tile: int


@dataclass(frozen=True)
class Candidate:
    """One combination of the searched settings."""

    backend: str
    precision: str
    layout: InputLayout

    @property
    def settings(self) -> dict[str, Any]:
        """The values of the searched fields of `BackendSettings`, by name."""
        layout = self.layout
        return {
            "backend": self.backend,
            "precision": self.precision,
            "input_size": layout.input_size,
            "tile": layout.tile,
        }

    def __str__(self) -> str:
        tile_text = f" tile {self.layout.tile}" if self.layout.tile else ""
        return f"{self.backend} {self.precision} {self.layout.input_size}{tile_text}"


@dataclass(frozen=True)
class SearchSpace:
    """The values of each searched setting.

    Attributes:
        backends: The backend names.
        precisions: The float precisions in order of preference, followed by "int8" if it is available.
        layout_series: Lists of layouts in ascending pixel count: one of input sizes and one of tile sizes, if allowed.
        initial_layout: The layout at which the search starts, which has the model's tile size if it has one.
    """

    backends: list[str]
    precisions: list[str]
    layout_series: list[list[InputLayout]]
    initial_layout: InputLayout


def build_search_space(model: ModelFile, camera_wh: tuple[int, int], fixed_settings: Mapping[str, Any]) -> SearchSpace:
    """Return the space for `model` on frames of `camera_wh`.

    `fixed_settings` has the fields of `BackendSettings` that the user set. Those are not searched, unless they are
    a `backend` or `precision` of "auto".

    Raises:
        UserError: A value in `fixed_settings` is invalid, or is invalid for `model` or `camera_wh`.
    """
    settings = BackendSettings(**{"tile": 0, **fixed_settings}).resolve_tile(model.info.tile)
    backends = _list_backends(settings)
    needs_engines = any(BACKENDS[name].requires_static_shapes for name in backends if name in BACKENDS)
    min_pixel_ratio = _MIN_ENGINE_PIXEL_RATIO if needs_engines else _MIN_PIXEL_RATIO

    def create_layout(input_size: str, tile: int) -> InputLayout:
        sizes_wh = list_input_sizes(model, replace(settings, input_size=input_size, tile=tile), camera_wh)
        pixel_count = sum(width * height for width, height in sizes_wh)
        return InputLayout(pixel_count, input_size if tile else "{}x{}".format(*sizes_wh[0]), tile)

    initial_layout = create_layout(settings.input_size, settings.tile)
    layout_series = [[initial_layout]]
    if not (settings.tile or model.fixed_wh or "input_size" in fixed_settings):
        layouts = [create_layout(input_size, 0) for input_size in _list_input_sizes(model, camera_wh)]
        smaller = _subsample_layouts(initial_layout, sorted(layouts, reverse=True), 1 / min_pixel_ratio)
        larger = _subsample_layouts(initial_layout, sorted(layouts), min_pixel_ratio)
        layout_series = [[*reversed(smaller), initial_layout, *larger]]
    if "tile" not in fixed_settings:
        # With an explicit input size, all tile sizes use the same engines.
        input_size = initial_layout.input_size if needs_engines else settings.input_size
        tiled_layouts = []
        for tile in _list_tile_sizes(model, camera_wh):
            # BadFrame: the frame would have too many tiles.
            with suppress(BadFrame):
                tiled_layouts.append(create_layout(input_size, tile))
        # Of equal pixel counts the smallest tile sorts first, and it has the highest magnification.
        tile_series = _subsample_layouts(initial_layout, sorted(tiled_layouts), _MIN_PIXEL_RATIO)
        if 0 < model.info.tile < max(camera_wh):
            initial_layout = create_layout(input_size, model.info.tile)
            tile_series = sorted({initial_layout, *tile_series})
        if tile_series:
            layout_series.append(tile_series)
    return SearchSpace(backends, _list_precisions(model, settings, backends), layout_series, initial_layout)


def _list_backends(settings: BackendSettings) -> list[str]:
    """Return the backends that `settings.backend` can resolve to. Without any, opening "auto" reports the error."""
    installed = list_installed_backends()
    if settings.backend != "auto" or not installed:
        return [settings.backend]
    return installed if installed[0] in CPU_BACKENDS else installed[:1]


def _list_precisions(model: ModelFile, settings: BackendSettings, backends: list[str]) -> list[str]:
    if settings.precision != "auto":
        return [settings.precision]
    if model.precision != "fp32":
        return [model.precision]
    if backends != ["tensorrt"]:
        return ["fp32", "int8"]
    # The DLA runs neither FP32 nor an INT8 file.
    return ["fp16", "fp32", "int8"] if settings.dla_core == NO_DLA else ["fp16"]


def _list_input_sizes(model: ModelFile, camera_wh: tuple[int, int]) -> list[str]:
    """Return sizes up to the larger of the frame and the model's default, with the aspect ratio that `auto` has."""
    info = model.info
    aspect_wh = info.default_wh if info.fit == "stretch" else camera_wh
    min_side = info.stride * max(1, round(max(info.default_wh) * _MIN_INPUT_FRACTION / info.stride))
    long_sides = range(min_side, max(*camera_wh, *info.default_wh) + 1, info.stride)
    return ["{}x{}".format(*compute_adaptive_input_wh(aspect_wh, (side, side), info.stride)) for side in long_sides]


def _list_tile_sizes(model: ModelFile, camera_wh: tuple[int, int]) -> range:
    min_size = max(model.info.stride, 32, int(max(model.info.default_wh) * _MIN_TILE_FRACTION))
    return range(min_size, max(camera_wh), _TILE_SIZE_STEP)


def _subsample_layouts(start: InputLayout, layouts: Iterable[InputLayout], ratio: float) -> list[InputLayout]:
    """Return each of `layouts` whose pixel count differs from the previous selection's by `ratio` or more.

    The first is compared with `start`. A `ratio` above 1 selects ascending pixel counts, and one below 1 descending.
    """
    selected = [start]
    for layout in layouts:
        limit = selected[-1].pixel_count * ratio
        if layout.pixel_count >= limit if ratio > 1 else layout.pixel_count <= limit:
            selected.append(layout)
    return selected[1:]
