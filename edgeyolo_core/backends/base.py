"""The backend base class: per-shape network loading, and batches of any size."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import Counter
from typing import Callable, ClassVar

import numpy as np

from edgeyolo_core.backends.buffer_pool import BufferPool
from edgeyolo_core.common.detector_settings import BackendSettings
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.model_file.format import ModelFile

# Runs a loaded network on one batch. The caller owns the returned array.
InferenceFunction = Callable[[np.ndarray], np.ndarray]

# A static-shape network is fastest, but loading one takes as long as dozens of frames. A camera has one shape. An
# image directory has many, and those beyond this limit use a single dynamic-shape network. Tiling adds one, for
# the full frame.
_MAX_STATIC_SHAPES = 2
# After about this many images, a static-shape network has saved as much time as it took to load.
_MIN_IMAGES_PER_STATIC_SHAPE = 100


class Backend(ABC):
    """An inference library that runs one model file. All methods are thread-safe.

    Args:
        model: The model file to run.
        settings: The precision, thread count and device to use.
        stop: Cancels a slow load, such as an engine build, when it is set.

    Attributes:
        display_name: The library's name, for messages.
        requires_static_shapes: Whether each input shape needs its own network, which is slow to build.
        is_asynchronous: Whether `begin_inference` returns while the network is still running.
        precision: "fp32", "fp16" or "int8".
        description: The library, its version, the device and the precision.
        activity: The operation that currently blocks inference, such as "building engine", or "".
        input_wh: The most recent input width and height in pixels, or None before the first load.

    Raises:
        UserError: The library cannot be imported, or does not support `settings` for `model`.
    """

    display_name: ClassVar[str]
    requires_static_shapes: ClassVar[bool] = False
    is_asynchronous: ClassVar[bool] = False

    def __init__(self, model: ModelFile, settings: BackendSettings, stop: threading.Event) -> None:
        self._model = model
        self._settings = settings
        self._stop = stop
        if model.precision != "fp32" and settings.precision not in ("auto", model.precision):
            raise UserError(
                f"precision is {settings.precision}, but {model.path} was exported in {model.precision}. Set precision "
                "to auto, or use the original fp32 model."
            )
        self.precision = self._resolve_precision_for_fp32_model() if model.precision == "fp32" else model.precision
        self.activity = ""
        self.input_wh: tuple[int, int] | None = None
        self._networks_by_shape: dict[tuple[int, ...] | None, InferenceFunction] = {}
        self._planned_static_sizes_wh: set[tuple[int, int]] | None = None
        self._input_pool = BufferPool()
        self._lock = threading.Lock()
        self._is_closed = False
        try:
            self.description = f"{self.display_name} {self._initialize_device()}, {self.precision}"
        except ImportError as error:
            raise UserError(
                f"{self.display_name} is installed but cannot be imported ({error}). Reinstall it, or set `backend`."
            ) from error

    def plan_input_sizes(self, image_counts: Counter[tuple[int, int]]) -> None:
        """Load static-shape networks only for the frequent sizes in `image_counts`, which is by width and height."""
        if len(image_counts) > 1 and not self.requires_static_shapes:
            most_common = image_counts.most_common(_MAX_STATIC_SHAPES)
            self._planned_static_sizes_wh = {wh for wh, count in most_common if count >= _MIN_IMAGES_PER_STATIC_SHAPE}

    def preload_shape(self, shape: tuple[int, ...]) -> bool:
        """Load the network for the NHWC `shape` ahead of its first inference. Return False if it was already loaded."""
        with self._lock:
            previous_count = len(self._networks_by_shape)
            self._get_or_load_network((self._model.fixed_batch or shape[0], *shape[1:]))
            return len(self._networks_by_shape) > previous_count

    def allocate_input(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an uninitialized uint8 array of `shape` that `begin_inference` reads without a copy.

        Do not write to the array after passing it to `begin_inference`.
        """
        return self._input_pool.lease_array(shape)

    def infer(self, images: np.ndarray) -> np.ndarray:
        """Run the network and wait for its output.

        Args:
            images: uint8 pixels of shape (batch, height, width, 3).

        Returns:
            Unsorted candidates of shape (batch, rows, 6). A row is x1, y1, x2, y2 in input pixels, score and class ID.

        Raises:
            UserError: The network fails to load or run, or the backend is closed.
        """
        batch_size = self._model.fixed_batch or len(images)
        with self._lock:
            network = self._get_or_load_network((batch_size, *images.shape[1:]))
            if batch_size == len(images):
                return network(images)
            batch_count = -(-len(images) // batch_size)
            # np.resize pads the last batch by repeating images.
            batches = np.resize(images, (batch_count, batch_size, *images.shape[1:]))
            return np.concatenate([network(batch) for batch in batches])[: len(images)]

    def begin_inference(self, images: np.ndarray) -> Callable[[], np.ndarray]:
        """Start `infer` on `images`. Call the returned function exactly once to wait for the candidates."""
        candidates = self.infer(images)
        return lambda: candidates

    def close(self) -> None:
        """Wait for a running inference, then release all networks. Any later inference raises `UserError`."""
        with self._lock:
            self._is_closed = True
            self._networks_by_shape.clear()

    @abstractmethod
    def _initialize_device(self) -> str:
        """Import the library and open the device. Return the library's version and the device's name."""

    @abstractmethod
    def _load_network(self, shape: tuple[int, ...] | None) -> InferenceFunction:
        """Load the network for `shape`. None means a dynamic shape, and is not passed if `requires_static_shapes`."""

    def _resolve_precision_for_fp32_model(self) -> str:
        requested = self._settings.precision
        if requested not in ("auto", "fp32"):
            hint = f"Run `{self._int8_export_command}`." if requested == "int8" else "Set precision to auto."
            raise UserError(
                f"precision is {requested}, but {self.display_name} runs {self._model.path.name} in fp32. {hint}"
            )
        return "fp32"

    @property
    def _int8_export_command(self) -> str:
        return f"edgeyolo export {self._model.path} --precision int8 --data DATA -o int8.onnx"

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise UserError("The detector has been closed. Create a new one.")

    def _get_or_load_network(self, shape: tuple[int, ...]) -> InferenceFunction:
        self._raise_if_closed()
        networks = self._networks_by_shape
        max_static_count = _MAX_STATIC_SHAPES + bool(self._settings.tile)
        is_static = self.requires_static_shapes or shape in networks or len(networks) < max_static_count
        key = shape if is_static else None
        if self._planned_static_sizes_wh is not None:
            key = shape if (shape[2], shape[1]) in self._planned_static_sizes_wh else None
        if key not in networks:
            self.activity = "loading model"
            try:
                networks[key] = self._load_network(key)
            finally:
                self.activity = ""
        self.input_wh = (shape[2], shape[1])
        return networks[key]
