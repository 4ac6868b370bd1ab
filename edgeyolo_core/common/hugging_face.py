"""Process-wide settings of the Hugging Face Hub client."""

from __future__ import annotations

# Behind a hub mirror, HF_HUB_ETAG_TIMEOUT can be 1500000000, and epoll raises OverflowError above 2**31 milliseconds.
_MAX_TIMEOUT_S = 86_400


def configure_hub_client() -> None:
    """Disable the telemetry of huggingface_hub and transformers, and limit the metadata timeout."""
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True
    # The environment variable overrides the `etag_timeout` argument, so it can be limited only here.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
