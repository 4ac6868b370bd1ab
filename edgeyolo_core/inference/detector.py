"""`Detector`: pre-processing, inference and post-processing of an image or a list of images."""

from __future__ import annotations

import logging
import os
import threading
from collections import Counter
from dataclasses import asdict
from typing import Any, Callable, Mapping, Sequence, TypeVar, overload

import numpy as np

from edgeyolo_core.backends.registry import open_backend
from edgeyolo_core.common.detector_settings import BackendSettings, PostprocessSettings, TrackerInputSettings
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.imaging.image_argument import validate_image
from edgeyolo_core.imaging.lazy_image import AnyImage, LazyImage
from edgeyolo_core.imaging.letterbox import Letterbox, apply_letterbox, compute_resized_wh
from edgeyolo_core.inference.batching import Batcher
from edgeyolo_core.inference.input_size import InputSizeSelector
from edgeyolo_core.inference.list_runner import ListRunner
from edgeyolo_core.inference.masking.mask import MaskSource, load_mask
from edgeyolo_core.inference.postprocessor import Postprocessor
from edgeyolo_core.inference.tile_runner import TileOutputs, TileRunner
from edgeyolo_core.inference.tile_selection import TileSelector, find_unmasked_tiles
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import resolve_model_path
from edgeyolo_core.structures.detections import Detections
from edgeyolo_core.structures.frame_mask import FrameMask

log = logging.getLogger(__name__)

_DetectorT = TypeVar("_DetectorT", bound="Detector")

_MAX_TILED_FLOW_WH = (1920, 1920)


def _allocate_input(shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, np.uint8)


def _parse_settings(settings: dict[str, Any]) -> tuple[BackendSettings, PostprocessSettings]:
    backend_names = BackendSettings.get_field_names()
    valid_names = backend_names + PostprocessSettings.get_field_names()
    for name in settings:
        if name not in valid_names:
            raise UserError(f"There is no setting {name!r}.{format_suggestion(name, ['model', 'mask', *valid_names])}")
    backend_values = {name: value for name, value in settings.items() if name in backend_names}
    postprocess_values = {name: value for name, value in settings.items() if name not in backend_names}
    return BackendSettings(**backend_values), PostprocessSettings(**postprocess_values)


class Detector:
    """Detects objects in BGR images. It is thread-safe, and a context manager that calls `close`.

    Args:
        model: The path of a model file, or a known model name.
        stop: Setting it cancels a download or an engine build in progress.
        camera_count: The number of cameras that share a `Pipeline`, which is the default `batch` without tiling.
        mask: The regions to exclude: the path of an image or a polygon file, polygons, or an image array.
        **settings: Fields of `BackendSettings` and `PostprocessSettings`, such as `score_threshold`.
            `class_thresholds` takes a dict from class name to score.

    Raises:
        UserError: A setting or the mask is invalid, or the model cannot be loaded.
        Cancelled: `stop` was set.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        stop: threading.Event | None = None,
        camera_count: int = 1,
        mask: MaskSource = None,
        **settings: Any,
    ) -> None:
        backend_settings, postprocess_settings = _parse_settings(settings)
        self.mask = load_mask(mask)
        stop = stop or threading.Event()
        self.model = ModelFile.read(resolve_model_path(model, stop))
        self.postprocess_settings = postprocess_settings
        requested_batch_size = backend_settings.batch
        backend_settings = backend_settings.resolve_tile(self.model.info.tile).resolve_batch_size(camera_count)
        self.backend_settings = backend_settings
        self._postprocessor = Postprocessor(self.model)
        self._size_selector = InputSizeSelector(self.model, backend_settings.input_size)
        self.backend = open_backend(self.model, backend_settings, stop)
        self._tile_runner = TileRunner(self.model, self.backend, backend_settings) if backend_settings.tile else None
        # With tiling, `batch` applies to the tiles. Batching the full frames too would need one more engine.
        batch_size = 1 if self._tile_runner else backend_settings.batch
        self.batcher = Batcher(self.backend, batch_size, self.model.fixed_batch)
        self._list_runner = ListRunner(self.model, self.backend, requested_batch_size)
        log.info("Running %s on %s", self.model.path, self.backend.description)
        if backend_settings.tile and backend_settings.tile == self.model.info.tile:
            log.info("The model was trained for tiles of %d pixels. A tile of 0 disables them.", backend_settings.tile)

    @property
    def classes(self) -> tuple[str, ...]:
        """The model's class names, by class index."""
        return self.model.info.classes

    @property
    def postprocess_settings(self) -> PostprocessSettings:
        """The current settings. Assignment raises `UserError` if they name a class that the model does not have."""
        return self._postprocess_settings

    @postprocess_settings.setter
    def postprocess_settings(self, settings: PostprocessSettings) -> None:
        self.model.check_class_names(settings.classes)
        self.model.check_class_names(dict(settings.class_thresholds), "class_thresholds")
        self._resolved_settings = settings.resolve_nms_kind(self.model.info.nms_kind)
        self._tracker_input_settings = TrackerInputSettings(**asdict(self._resolved_settings))
        self._postprocess_settings = settings

    def get_resolved_settings(self, for_tracker: bool) -> PostprocessSettings:
        """Return the current settings with the model's NMS type. With `for_tracker`, they keep low-confidence boxes."""
        return self._tracker_input_settings if for_tracker else self._resolved_settings

    @overload
    def __call__(self, image: AnyImage) -> Detections: ...

    @overload
    def __call__(self, image: Sequence[AnyImage]) -> list[Detections]: ...

    def __call__(self, image: AnyImage | Sequence[AnyImage]) -> Detections | list[Detections]:
        """Return the detections in `image`, a uint8 (height, width, 3) BGR array.

        For a list or tuple of images of any sizes, or an (n, height, width, 3) array, return a list in the same order.

        Raises:
            BadFrame: An image is invalid or does not fit the mask. The message has its index, if it is in a list.
        """
        if not (isinstance(image, (list, tuple)) or (isinstance(image, np.ndarray) and image.ndim == 4)):
            image = validate_image(image)
            return self._detect_image(image, self.mask.scale_to_frame(image.size_wh) if self.mask else None)
        if self._tile_runner:
            return self._list_runner.detect_singly(image, self.mask, self._select_input_wh, self)
        return self._list_runner.detect_in_batches(image, self.mask, self._select_input_wh, self.postprocess)

    def warm_up(self, frame_sizes_wh: Sequence[tuple[int, int]] = ()) -> None:
        """Load the networks for cameras of `frame_sizes_wh`, and run one black frame of each size.

        If the input size does not depend on the frame, the network is loaded even if `frame_sizes_wh` is empty.
        """
        runner = self._tile_runner
        if constant_wh := (runner or self._size_selector).constant_wh:
            self.batcher.load_for_shape((constant_wh[1], constant_wh[0], 3))
            if runner:
                runner.load_networks(constant_wh)
        for width, height in frame_sizes_wh:
            image = np.zeros((height, width, 3), np.uint8)
            self.register_camera(image)
            self.load_networks((width, height))
            self._detect_image(LazyImage.from_image(image), None)

    def plan_frame_sizes(self, frame_counts: Mapping[tuple[int, int], int]) -> None:
        """Declare the expected `frame_counts` by width and height, so that no network is loaded for a rare size."""
        if not self._tile_runner:
            image_counts: Counter[tuple[int, int]] = Counter()
            for frame_wh, frame_count in frame_counts.items():
                image_counts[self._size_selector(frame_wh, False)] += frame_count
            self.backend.plan_input_sizes(image_counts)

    def register_camera(self, image: AnyImage) -> None:
        """Declare that many frames have the size of `image`, so that TensorRT builds tile engines adapted to it."""
        if self._tile_runner:
            self._tile_runner.camera_sizes_wh.add(validate_image(image).size_wh)

    def load_networks(self, frame_wh: tuple[int, int]) -> bool:
        """Load the networks for a frame of `frame_wh`. Return whether anything had to be loaded."""
        had_to_load = False
        # The tiles come first, since a CPU backend optimizes only its first few shapes.
        if self._tile_runner and (layout := self._tile_runner.get_layout(frame_wh)):
            had_to_load = self._tile_runner.load_networks(layout.input_wh, layout.tile_count)
        width, height = self._select_input_wh(frame_wh)
        return self.batcher.load_for_shape((height, width, 3)) or had_to_load

    def preprocess(
        self, image: AnyImage, allocate: Callable[[tuple[int, ...]], np.ndarray] = _allocate_input
    ) -> tuple[np.ndarray, list[Letterbox]]:
        """Resize `image` into the network input.

        Args:
            image: A uint8 (height, width, 3) BGR array, or a `LazyImage`.
            allocate: Returns an uninitialized uint8 array of the given shape.

        Returns:
            The NHWC batch of the full image, and a list of its `Letterbox`. `run_tiles` adds any tiles.

        Raises:
            BadFrame: `image` is invalid, or needs too many tiles.
        """
        image = validate_image(image)
        if self._tile_runner and self._tile_runner.get_layout(image.size_wh):
            # A decoding error must be raised here, and the image must not be decoded twice.
            image.decode_full_size()
        width, height = self._select_input_wh(image.size_wh)
        batch = allocate((1, height, width, 3))
        return batch, [apply_letterbox(image, batch[0], self.model.info.fit)]

    def select_flow_wh(self, frame_wh: tuple[int, int]) -> tuple[int, int]:
        """Return the resolution for optical flow in a frame of `frame_wh`, which is about what the network sees."""
        max_wh = _MAX_TILED_FLOW_WH if self._tile_runner else self._select_input_wh(frame_wh)
        return min(frame_wh, compute_resized_wh(frame_wh, max_wh))

    def run_tiles(
        self,
        image: LazyImage,
        get_candidates: Callable[[], np.ndarray],
        letterboxes: Sequence[Letterbox],
        selector: TileSelector | None = None,
        for_tracker: bool = False,
        mask: FrameMask | None = None,
    ) -> tuple[np.ndarray, TileOutputs | None]:
        """Finish the inference of the full `image`, and run its tiles.

        Args:
            image: The frame that was passed to `preprocess`.
            get_candidates: Waits for the network output of the full frame.
            letterboxes: The list that `preprocess` returned.
            selector: The state of the frame's camera, if tiles may be skipped. By default every tile runs.
            for_tracker: Whether the low-confidence boxes that continue tracks also keep a tile from being skipped.
            mask: The frame's excluded regions. A tile that is entirely excluded does not run.

        Returns:
            The result of `get_candidates`, and the output of the tiles, or None if the frame has none.
        """
        runner = self._tile_runner
        if not (runner and (layout := runner.get_layout(image.size_wh))):
            return get_candidates(), None
        pixels = image.decode_full_size()
        if not selector:
            return get_candidates(), runner.run_tiles(pixels, layout, find_unmasked_tiles(layout, mask))
        # An accelerator computes the full frame meanwhile.
        selector.begin_frame(pixels, layout, self.get_resolved_settings(for_tracker), self.classes, mask)
        candidates = get_candidates()
        self._postprocessor.check_output_shape(candidates, letterboxes)
        tile_indices = selector.select_tiles(candidates[0], letterboxes[0])
        tile_outputs = runner.run_tiles(pixels, layout, tile_indices)
        self._postprocessor.check_output_shape(tile_outputs.candidates, tile_outputs.letterboxes)
        selector.record_tiles(tile_indices, tile_outputs.candidates, tile_outputs.letterboxes)
        return candidates, tile_outputs

    def postprocess(
        self,
        candidates: np.ndarray,
        letterboxes: Sequence[Letterbox],
        tile_outputs: TileOutputs | None = None,
        mask: FrameMask | None = None,
    ) -> Detections:
        """Convert `candidates`, the network output for one frame, to detections with the `letterboxes` of `preprocess`.

        The detections in `tile_outputs`, from `run_tiles`, are merged with them. Boxes in `mask` are discarded.

        Raises:
            UserError: The output contradicts the model's metadata, which only running the graph can reveal.
        """
        return self.postprocess_with_settings(self._resolved_settings, candidates, letterboxes, tile_outputs, mask)

    def postprocess_with_settings(
        self,
        settings: PostprocessSettings,
        candidates: np.ndarray,
        letterboxes: Sequence[Letterbox],
        tile_outputs: TileOutputs | None,
        mask: FrameMask | None,
    ) -> Detections:
        """Do the same as `postprocess`, with `settings` from `get_resolved_settings`."""
        return self._postprocessor.compute_detections(settings, candidates, letterboxes, tile_outputs, mask)

    def close(self) -> None:
        """Release the backend, after any inference in progress."""
        self.backend.close()

    def __enter__(self: _DetectorT) -> _DetectorT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _detect_image(self, image: LazyImage, mask: FrameMask | None) -> Detections:
        batch, letterboxes = self.preprocess(image, self.backend.allocate_input)
        if not self._tile_runner:
            return self.postprocess(self.batcher.start_inference(batch)(), letterboxes, None, mask)
        self.load_networks(image.size_wh)
        candidates, tile_outputs = self.run_tiles(image, self.batcher.start_inference(batch), letterboxes, mask=mask)
        return self.postprocess(candidates, letterboxes, tile_outputs, mask)

    def _select_input_wh(self, frame_wh: tuple[int, int]) -> tuple[int, int]:
        runner = self._tile_runner
        if not runner:
            return self._size_selector(frame_wh, self.backend.requires_static_shapes)
        return self._size_selector(frame_wh, False) if runner.is_adapted_to(frame_wh) else runner.nominal_wh
