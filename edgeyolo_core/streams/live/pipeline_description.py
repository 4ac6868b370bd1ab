"""Turn a user's GStreamer pipeline or csi:// address into a description that ends in an appsink."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from fractions import Fraction
from urllib.parse import parse_qsl

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import UserError, format_suggestion
from edgeyolo_core.streams.live.urls import StreamUrl

SINK_NAME = "edgeyolo_sink"

_LAUNCH_COMMAND = re.compile(r"^\s*gst-launch(?:-1\.0)?(?:\s+-[\w-]+)*\s+")
# An element that is followed by a property or a link, or a lone source element.
_PIPELINE = re.compile(r"\s*(?:[a-z][a-z0-9_-]*(?:\s+[\w-]+\s*=|[\s\\]*![\s\\]*['\"a-z])|[a-z0-9]+src\s*$)")
# Text up to a link, which is a "!" outside of quotes and passwords.
_ELEMENT = re.compile(r"""(?:"(?:\\.|[^"\\])*"|://[^\s"]*@|(?<=pw=)[^\s"]+|[^!])+""")
# In double quotes, a password may also contain spaces and apostrophes.
_URL_WITH_USER = re.compile(r"""(?<=")(?:rtsp[ast]?|https?)://[^"]*@[^"]*|\b(?:rtsp[ast]?|https?)://[^\s"]*@[^\s"]*""")
_APPLICATION_OR_DISPLAY_SINK = re.compile(
    r"(?:app|fake|fakevideo|autovideo|fpsdisplay|x|xv|gl|gtk|gtkgl|wayland|kms|nv\w+?)(?:image)?sink\b"
)
_NVMM_PRODUCER = re.compile(r"nvarguscamerasrc|nvv4l2camerasrc|nvv4l2decoder|.*memory:NVMM")
_CSI_DEFAULTS = {"size": "1280x720", "rate": "30", "flip": "0"}
_CSI_PATTERNS = {"size": r"[1-9]\d{1,4}x[1-9]\d{1,4}", "rate": r"[1-9]\d{0,2}(\.\d{1,3})?", "flip": "[0-7]"}
_CSI_EXAMPLE = "csi://0?size=1920x1080&rate=30&flip=2"


def is_pipeline(name: str) -> bool:
    """Return whether the source `name` has the form of a GStreamer pipeline."""
    return bool(_LAUNCH_COMMAND.match(name) or _PIPELINE.match(name) or "!" in name.split())


def create_csi_pipeline(address: str) -> str:
    """Return the pipeline for a Jetson's camera at `address`, such as csi://0. Raise `UserError` if it is invalid."""
    name = redact_credentials(address)
    sensor, _, query = address.partition("://")[2].partition("?")
    if not re.fullmatch("[0-9]{1,3}", sensor):
        raise UserError(f"{name} has no sensor number. Write it as in {_CSI_EXAMPLE}.")
    options = {**_CSI_DEFAULTS, **dict(parse_qsl(query, keep_blank_values=True))}
    for key, value in options.items():
        if key not in _CSI_PATTERNS:
            suggestion = format_suggestion(key, _CSI_PATTERNS)
            raise UserError(f"{name} has the unknown option {key!r}.{suggestion} Write it as in {_CSI_EXAMPLE}.")
        if not re.fullmatch(_CSI_PATTERNS[key], value):
            raise UserError(f"{name} has the invalid {key} {value!r}. Write it as in {_CSI_EXAMPLE}.")
    width, height = options["size"].split("x")
    rate = Fraction(options["rate"])
    return (
        f"nvarguscamerasrc sensor-id={int(sensor)} ! video/x-raw(memory:NVMM),width={width},height={height},"
        f"format=NV12,framerate={rate.numerator}/{rate.denominator} ! nvvidconv flip-method={options['flip']} ! "
        "video/x-raw,format=I420"
    )


def complete_pipeline(pipeline: str, pixel_formats: tuple[str, ...]) -> str:
    """Return `pipeline` with its appsink or final display sink replaced by an appsink named `SINK_NAME`.

    `pipeline` may be a gst-launch command, with the shell's quotes. The appsink accepts GStreamer's `pixel_formats`.
    """
    pipeline = re.sub(r"\\\s*\n|\s+-[ev]+\s*$", " ", _LAUNCH_COMMAND.sub("", pipeline))
    elements = [_remove_shell_quotes(element.strip()) for element in _ELEMENT.findall(pipeline) if element.strip()]
    sink_index = next((index for index, element in enumerate(elements) if re.match(r"appsink\b", element)), None)
    next_branch = []
    if sink_index is not None:
        # Another branch of a tee may follow, as in "appsink t. ! queue ! filesink".
        branch_start = re.search(r"\s[\w-]+\.[\w-]*$", elements[sink_index])
        next_branch = [branch_start[0] if branch_start else "", *elements[sink_index + 1 :]]
        elements = elements[:sink_index]
    elif elements and _APPLICATION_OR_DISPLAY_SINK.match(elements[-1]):
        elements = [element for element in elements[:-1] if element != "nvegltransform"]
    if _ends_in_device_memory(elements):
        elements.append("nvvidconv")
    caps = f"video/x-raw,format={{{','.join(pixel_formats)}}}"
    sink = f"appsink name={SINK_NAME} max-buffers=1 drop=true enable-last-sample=false"
    description = " ! ".join([*elements, "videoconvert", caps, sink]) + " ! ".join(next_branch)
    return _URL_WITH_USER.sub(_escape_url, description)


def _remove_shell_quotes(element: str) -> str:
    element = re.sub(r"""^(['"])(.*)\1$""", r"\2", element, flags=re.DOTALL)
    element = re.sub(r"""(?<=pw=)[^\s"']\S*""", lambda match: json.dumps(match[0], ensure_ascii=False), element)
    element = re.sub(r"='([^'\"]*)'(?=\s|$)", r'="\1"', element)
    return re.sub(r"\\([()])", r"\1", element) if element.startswith("video/") else element


def _ends_in_device_memory(elements: list[str]) -> bool:
    for element in reversed(elements):
        if _NVMM_PRODUCER.match(element):
            return True
        if element.startswith(("nvvidconv", "video/x-raw", "videoconvert")):
            break
    return False


def _escape_url(match: re.Match[str]) -> str:
    with suppress(UserError):
        return StreamUrl.parse(match[0]).format_url()
    return match[0]
