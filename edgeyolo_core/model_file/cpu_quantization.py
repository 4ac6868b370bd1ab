"""The metadata of an INT8 model file from which a CPU backend derives its own quantized graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

_MAX_ACTIVATION = 1e30


@dataclass(frozen=True)
class CpuQuantization:
    """Which convolutions a CPU backend quantizes, and the calibrated ranges that it needs for that.

    Attributes:
        convolutions: The output names of the convolutions to quantize. They may differ from those with Q/DQ pairs.
        ranges: The minimum and maximum of each activation of the convolutional subgraph, by tensor name.
    """

    convolutions: tuple[str, ...]
    ranges: Mapping[str, tuple[float, float]]

    @classmethod
    def from_json_object(cls, values: Any) -> CpuQuantization:
        """Validate `values`, a parsed JSON object. Raise `ValueError` if it is invalid."""
        try:
            ranges = {name: (float(lower), float(upper)) for name, (lower, upper) in values["ranges"].items()}
            convolutions = tuple(map(str, values["convolutions"]))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError("its cpu_quantization needs a list of convolutions, and ranges of two numbers") from error
        for name, (minimum, maximum) in ranges.items():
            if not -_MAX_ACTIVATION <= minimum <= maximum <= _MAX_ACTIVATION:
                raise ValueError(f"the range of {name!r:.60} is not a finite minimum and maximum")
        for name in convolutions:
            if name not in ranges:
                raise ValueError(f"the convolution {name!r:.60} has no range")
        return cls(convolutions, ranges)
