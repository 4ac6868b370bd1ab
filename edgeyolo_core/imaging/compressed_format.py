"""Parse the `format` field of a CompressedImage, as compressed_image_transport writes it."""

from __future__ import annotations

import re
from typing import NamedTuple

_FORMAT = re.compile(r"\s*(\w*)\s*(?:;\s*(\w*)\s*(?:compressed\s*(\w*))?)?")
_BAYER = re.compile(r"bayer_(rggb|bggr|gbrg|grbg)(8|16)")


class CompressedFormat(NamedTuple):
    """The parts of "ORIGINAL; CODEC compressed TARGET", in lower case. Each may be empty."""

    original: str
    codec: str
    target: str
    """The encoding to which the publisher converted the image before it called OpenCV's encoder."""

    @classmethod
    def parse(cls, text: str) -> CompressedFormat:
        """Split the `format` field `text` into its parts. Any string is accepted."""
        match = _FORMAT.match(text.lower())
        assert match
        return cls(*match.groups(""))

    @property
    def is_bayer(self) -> bool:
        """Whether the pixels are a Bayer mosaic. By default, the publisher converts one to mono8 for JPEG."""
        return bool(_BAYER.fullmatch(self.target or self.original))

    @property
    def is_reduced_to_8_bits(self) -> bool:
        """Whether the publisher converted a 16-bit image to 8 bits before it encoded it."""
        return self.original.endswith("16") and self.target.endswith("8")

    @property
    def allows_reduced_decoding(self) -> bool:
        """Whether a JPEG may be decoded at a fraction of its size."""
        # A Bayer pattern does not survive downscaling, and a `BitDepthConverter` must process each frame exactly once.
        return not (self.is_bayer or self.is_reduced_to_8_bits)

    def get_decoded_encoding(self, is_color: bool) -> str:
        """Return the encoding of the pixels from `cv2.imdecode`: 3 channels if `is_color`, otherwise 1."""
        if not is_color:
            return (self.target or self.original) if self.is_bayer else "mono8"
        # Only for TIFF does the publisher pass color to the encoder without converting it.
        channel_order = self.target or (self.original if self.codec == "tiff" else "")
        return "rgb8" if channel_order.startswith("rgb") else "bgr8"
