"""The target of tuning, and the limits of its measurements."""

from __future__ import annotations

from dataclasses import dataclass

from edgeyolo_core.common.settings import DEFAULT_MAX_AP_LOSS, Settings, define_setting, require_integer, require_number


@dataclass(frozen=True)
class TuningSettings(Settings):
    """The required rate, and the settings that trade the search's duration against its accuracy."""

    rate: float = define_setting(30.0, require_number(0.01, 10_000), "Frames per second that the node must hold.")
    headroom: float = define_setting(
        0.2, require_number(0, 0.9), "Fraction of each frame period to reserve for other load and for variation."
    )
    max_images: int = define_setting(
        300, require_integer(1, 1_000_000), "Maximum number of images on which to evaluate each candidate."
    )
    max_ap_loss: float = define_setting(
        DEFAULT_MAX_AP_LOSS,
        require_number(0, 99),
        "Maximum loss of the INT8 model in AP points, as in `edgeyolo export`.",
    )
    seconds: float = define_setting(
        1.5, require_number(0, 600), "Duration of each timing; the selected candidate is timed again for longer."
    )
