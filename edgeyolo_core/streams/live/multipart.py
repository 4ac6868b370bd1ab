"""Split a multipart/x-mixed-replace body, such as an MJPEG stream, into its parts."""

from __future__ import annotations

from io import BufferedIOBase
from typing import Iterator

MAX_PART_BYTES = 100_000_000
_MAX_LINE_BYTES = 4096
_MAX_HEADER_LINES = 100
_JPEG_END = b"\xff\xd9"


def iterate_parts(body: BufferedIOBase) -> Iterator[tuple[dict[bytes, bytes], bytes]]:
    """Yield the headers, with lowercase names, and the content of each complete part of `body`.

    Cameras often declare another boundary than they send, so the first line that starts with "--" is used.

    Raises:
        ValueError: A part exceeds the size limits, or has invalid headers.
    """
    boundary = b""
    while True:
        headers = {}
        for _ in range(_MAX_HEADER_LINES):
            line = body.readline(_MAX_LINE_BYTES)
            name, colon, value = line.partition(b":")
            if not line:
                return
            if line.startswith(b"--"):
                boundary = boundary or line.strip()
            elif colon:
                headers[name.strip().lower()] = value.strip()
            elif headers and line.isspace():
                break
        else:
            raise ValueError("a part has invalid headers")
        if b"content-length" not in headers:
            content = _read_until_boundary(body, boundary)
        elif not headers[b"content-length"].isdigit() or (length := int(headers[b"content-length"])) > MAX_PART_BYTES:
            raise ValueError("a part has an invalid Content-Length")
        elif len(content := body.read(length)) < length:
            return
        if content:
            yield headers, content


def _read_until_boundary(body: BufferedIOBase, boundary: bytes) -> bytes:
    content = bytearray()
    while line := body.readline(MAX_PART_BYTES):
        if boundary and line.rstrip().endswith((boundary, boundary + b"--")):
            return bytes(content + line[: line.rindex(boundary)]).rstrip(b"\r\n")
        content += line
        # The boundary may arrive only with the next frame. A thumbnail has an end marker too, but no line break.
        if line.endswith(_JPEG_END + b"\r\n"):
            return bytes(content[:-2])
        if len(content) > MAX_PART_BYTES:
            raise ValueError(f"a part exceeds {MAX_PART_BYTES:,} bytes")
    return b""
