"""The ROS messages that carry video packets. This module does not import PyAV."""

from __future__ import annotations

import re
from typing import Any

from edgeyolo_core.common.errors import BadFrame

# The names without the package, which differs among the versions of ffmpeg_image_transport.
VIDEO_MESSAGE_NAMES = ("FFMPEGPacket", "CompressedVideo")
# FFMPEGPacket has the name of the encoder, such as libx264 or hevc_nvenc, or in later versions that of the codec.
_CODEC_PATTERNS = {"h264": r"[hx]\.?264|\bavc", "hevc": r"[hx]\.?265|hevc"}


class StreamStartError(BadFrame):
    """A packet cannot be decoded because the key frame before it precedes the start of the stream."""


def is_video_message(message: Any) -> bool:
    """Return whether `message` is an FFMPEGPacket, a CompressedVideo, or a CompressedImage with H.264 or H.265."""
    if hasattr(message, "pts") or not hasattr(message, "header"):
        return True
    return hasattr(message, "format") and find_codec_name(message.format) is not None


def get_video_format(message: Any) -> str:
    """Return the field of the video `message` that names its codec."""
    return message.format if hasattr(message, "format") else message.encoding


def find_codec_name(video_format: str) -> str | None:
    """Return FFmpeg's name for the codec in `video_format`, or None if it is neither H.264 nor H.265."""
    return next((name for name, pattern in _CODEC_PATTERNS.items() if re.search(pattern, video_format.lower())), None)


def find_luma_encoding(video_format: str) -> str | None:
    """Return the mono or Bayer encoding of the image that ffmpeg_image_transport has copied to the luma plane, if any.

    `video_format` is then "CODEC;PIXEL_FORMAT;CV_BRIDGE_TARGET;ORIGINAL", and the chroma planes are padding.
    """
    match = re.match(r"\w+;(?:nv12|yuv420p);(mono8|bayer_(?:rggb|bggr|gbrg|grbg)8);", video_format)
    return match[1] if match else None


def get_header(message: Any, header_type: Any) -> Any:
    """Return the header of `message`. For a CompressedVideo, which has none, create one of `header_type`."""
    if hasattr(message, "header"):
        return message.header
    return header_type(stamp=message.timestamp, frame_id=message.frame_id)
