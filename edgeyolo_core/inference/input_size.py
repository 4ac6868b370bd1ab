"""Selection of the network input size for each frame."""

from __future__ import annotations

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.settings import check_stride, parse_size
from edgeyolo_core.imaging.letterbox import compute_adaptive_input_wh
from edgeyolo_core.model_file.format import ModelFile


class InputSizeSelector:
    """Selects the requested input size, or one that is adapted to the frame's aspect ratio.

    Args:
        model: The model to run.
        requested_size: "auto" or "WIDTHxHEIGHT".

    Attributes:
        constant_wh: The input size if it is the same for every frame, else None.

    Raises:
        UserError: `requested_size` is not a multiple of the model's stride, or differs from its fixed size.
    """

    def __init__(self, model: ModelFile, requested_size: str) -> None:
        self._info = model.info
        self._first_wh: tuple[int, int] | None = None
        self.constant_wh = resolve_constant_wh(model, requested_size)
        if model.info.fit == "stretch":
            self.constant_wh = self.constant_wh or model.info.default_wh

    def __call__(self, source_wh: tuple[int, int], requires_static_shapes: bool) -> tuple[int, int]:
        """Return the input size for a frame of `source_wh`. With `requires_static_shapes`, use at most two sizes."""
        if self.constant_wh:
            return self.constant_wh
        width, height = compute_adaptive_input_wh(source_wh, self._info.default_wh, self._info.stride)
        if not requires_static_shapes:
            return width, height
        # An engine takes minutes to build, so there is one for the first frame's size and one that fits any frame.
        if self._first_wh is None:
            self._first_wh = (width, height)
        if width <= self._first_wh[0] and height <= self._first_wh[1]:
            return self._first_wh
        return self._info.default_wh


def resolve_constant_wh(model: ModelFile, requested_size: str) -> tuple[int, int] | None:
    """Return the only input size that `model` and `requested_size` allow, or None. Raise as `InputSizeSelector`."""
    requested_wh = parse_size(requested_size)
    if requested_wh is None:
        return model.fixed_wh
    if model.fixed_wh and requested_wh != model.fixed_wh:
        raise UserError(
            f"The input size is {requested_wh[0]}x{requested_wh[1]}, but {model.path} is fixed at "
            f"{model.fixed_wh[0]}x{model.fixed_wh[1]}. Leave the size at auto, or export the model at that size."
        )
    check_stride(requested_wh, model.info.stride)
    return requested_wh
