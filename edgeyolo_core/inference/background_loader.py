"""Loading of a detector on a background thread, while the current detector keeps running."""

from __future__ import annotations

import threading
from typing import Any, Mapping, Sequence

from edgeyolo_core.common.errors import Cancelled, UserError
from edgeyolo_core.inference.detector import Detector


class BackgroundLoader:
    """Creates a `Detector` on a new thread.

    Args:
        model: The path of a model file, or a known model name.
        settings: The keyword arguments of `Detector`.
        frame_sizes_wh: Unless it is None, the network is loaded too, and warmed up on a frame of each size.
        replaces: A loader to cancel. This one starts after its thread exits, so that only one is in memory.

    Attributes:
        stop: The detector's `stop` event, which cancels a download or an engine build.
    """

    def __init__(
        self,
        model: str,
        settings: Mapping[str, Any],
        frame_sizes_wh: Sequence[tuple[int, int]] | None,
        replaces: BackgroundLoader | None = None,
    ) -> None:
        self._previous_thread: threading.Thread | None = None
        if replaces:
            replaces.cancel(0)
            self._previous_thread = replaces._thread
        self.model = model
        self.stop = threading.Event()
        self._detector: Detector | None = None
        self._error: Exception = Cancelled()
        self._lock = threading.Lock()
        self._thread: threading.Thread = threading.Thread(
            target=self._load_detector, args=(settings, frame_sizes_wh), name="loading", daemon=True
        )
        self._thread.start()

    @property
    def is_done(self) -> bool:
        """Whether loading has succeeded, failed or been cancelled."""
        return not self._thread.is_alive()

    def get_detector(self) -> Detector:
        """Return the detector once `is_done`. Raise any failure as `UserError`, since another model may fix it."""
        if self._detector:
            return self._detector
        if isinstance(self._error, UserError):
            raise self._error
        raise UserError(f"{self.model} failed to load: {self._error!r}") from self._error

    def cancel(self, timeout_s: float) -> bool:
        """Stop loading, and return whether the thread exited within `timeout_s`. The detector is closed either way."""
        with self._lock:
            self.stop.set()
            if self._detector:
                self._detector.close()
        self._thread.join(timeout_s)
        return self.is_done

    def _load_detector(self, settings: Mapping[str, Any], frame_sizes_wh: Sequence[tuple[int, int]] | None) -> None:
        detector = None
        try:
            if self._previous_thread:
                self._previous_thread.join()
            if self.stop.is_set():
                raise Cancelled
            detector = Detector(self.model, stop=self.stop, **settings)
            if frame_sizes_wh is not None:
                detector.warm_up(frame_sizes_wh)
                if not detector.backend.input_wh:
                    # No frame size is known yet, but a network that cannot be loaded must fail now.
                    width, height = detector.model.info.default_wh
                    detector.backend.preload_shape((1, height, width, 3))
            with self._lock:
                if self.stop.is_set():
                    raise Cancelled
                self._detector = detector
        except Exception as error:  # noqa: BLE001 - re-raised by get_detector()
            # The traceback refers to this object and the model. That cycle would outlive a cancelled loader.
            if not self.stop.is_set():
                self._error = error
            if detector:
                detector.close()
