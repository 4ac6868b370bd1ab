"""Read an HTTP URL: an MJPEG stream, another endless stream, a camera's snapshots, or a file."""

from __future__ import annotations

import ipaddress
import math
import shutil
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from types import SimpleNamespace
from typing import Iterator
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urljoin, urlsplit

from edgeyolo_core.common.atomic_write import translate_write_errors
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.imaging.lazy_decoding import create_lazy_image
from edgeyolo_core.imaging.lazy_image import LazyImage
from edgeyolo_core.streams.live.connection import (
    TIMEOUT_S,
    FrameReceiver,
    StreamError,
    create_connection_error,
    create_lost_connection_error,
    create_status_error,
)
from edgeyolo_core.streams.live.multipart import MAX_PART_BYTES, iterate_parts
from edgeyolo_core.streams.live.urls import StreamUrl

_CHUNK_BYTES = 1 << 20
# Some servers declare the maximum length for an endless stream.
_ENDLESS_LENGTHS = (2**31 - 1, 2**32 - 1, 2**63 - 1)
_MAX_FILE_NAME_LENGTH = 60
_SNAPSHOT_PERIOD_S = 0.1


def download_if_finite(url: StreamUrl, cleanup: ExitStack) -> Path | None:
    """Download the image or video at `url` and return its path, or return None if it is a stream.

    The file is in a temporary directory, which `cleanup` removes.

    Raises:
        StreamError: The request failed.
        UserError: The file is incomplete, or cannot be written.
    """
    with _open_response(url) as response:
        main_type = response.headers.get_content_maintype()
        length = response.length
        if main_type == "multipart" or length in _ENDLESS_LENGTHS or (length is None and main_type != "image"):
            return None
        directory = Path(tempfile.mkdtemp(prefix="edgeyolo-"))
        cleanup.callback(shutil.rmtree, directory)
        if (length or 0) > shutil.disk_usage(directory).free:
            raise UserError(f"{url.name} has {length:,} bytes, which do not fit in {directory.parent}. Set TMPDIR.")
        # From the redacted name, since some cameras take the password in the path.
        file_name = Path(unquote(url.name.partition("?")[0]).replace("\0", "")).name[-_MAX_FILE_NAME_LENGTH:]
        path = directory / (file_name.lstrip(".") or "download")
        if main_type == "image" and response.headers.get_content_subtype() in ("jpeg", "png"):
            path = path.with_suffix(".png" if response.headers.get_content_subtype() == "png" else ".jpg")
        remaining_bytes = MAX_PART_BYTES if length is None else length
        with translate_write_errors(path), open(path, "wb") as file:
            while chunk := _read_available(response, min(_CHUNK_BYTES, remaining_bytes)):
                remaining_bytes -= file.write(chunk)
        if length and remaining_bytes:
            raise UserError(f"The download of {url.name} ended with {remaining_bytes:,} of {length:,} bytes missing.")
        return path


def receive_http_frames(url: StreamUrl, receiver: FrameReceiver) -> None:
    """Pass the frames of the stream at `url` to `receiver`. If it is an image, request it repeatedly.

    Raises:
        StreamError: The connection failed or ended.
    """
    due_time_s = 0.0
    while not receiver.stop.wait(due_time_s - time.monotonic()):
        due_time_s = time.monotonic() + _SNAPSHOT_PERIOD_S
        with _open_response(url) as response:
            main_type = response.headers.get_content_maintype()
            if main_type == "multipart":
                _receive_parts(url, response, receiver)
            elif main_type == "image":
                _receive_snapshot(url, response, receiver)
            else:
                from edgeyolo_core.streams.live.ffmpeg_stream import receive_ffmpeg_frames

                receive_ffmpeg_frames(url, receiver, SimpleNamespace(read=partial(_read_available, response)))


def _receive_parts(url: StreamUrl, response: HTTPResponse, receiver: FrameReceiver) -> None:
    cause: Exception | None = None
    try:
        for headers, content in iterate_parts(response):
            if receiver.stop.is_set():
                return
            receiver.put_image(partial(_create_image, content), _parse_timestamp(headers.get(b"x-timestamp", b"")))
    except (OSError, HTTPException, ValueError) as error:
        cause = error
    raise create_lost_connection_error(url.name, cause)


def _receive_snapshot(url: StreamUrl, response: HTTPResponse, receiver: FrameReceiver) -> None:
    arrival_time_s = time.monotonic()
    try:
        content = response.read(MAX_PART_BYTES)
    except (OSError, HTTPException) as error:
        raise create_lost_connection_error(url.name, error) from None
    # `length` counts the bytes that have not been read.
    if response.length:
        raise create_lost_connection_error(url.name, None)
    receiver.put_image(partial(_create_image, content), None, arrival_time_s)


def _create_image(content: bytes) -> LazyImage:
    return create_lazy_image(SimpleNamespace(data=content, format="jpeg"))


def _parse_timestamp(text: bytes) -> float | None:
    with suppress(ValueError):
        if 0 < (timestamp_s := float(text)) < math.inf:
            return timestamp_s
    return None


def _read_available(response: HTTPResponse, max_bytes: int) -> bytes:
    """Return up to `max_bytes` without waiting for more, or no bytes if the connection has ended or failed."""
    try:
        return response.read1(max_bytes)
    # The last two follow if another thread closes the response.
    except (OSError, HTTPException, ValueError, AttributeError):
        return b""


@contextmanager
def _open_response(url: StreamUrl) -> Iterator[HTTPResponse]:
    response = _send_request(url)
    if isinstance(response, StreamError):
        raise response
    with response:
        content_type = response.headers.get_content_type()
        if content_type == "text/html":
            raise StreamError(f"{url.name} is a web page. Use the address of the stream or image that it shows.")
        if "mpegurl" in content_type or urlsplit(response.url).path.endswith((".m3u8", ".mpd")):
            raise UserError(f"{url.name} is a playlist, which is not supported. Use the camera's rtsp:// address.")
        yield response


def _send_request(url: StreamUrl) -> HTTPResponse | StreamError:
    """Return the error instead of raising it, so that urllib's, which may quote the URL, is not chained to it."""
    address = url.format_url(has_user_information=False)
    # The password is sent only to this origin, also after a redirect.
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if url.user or url.password:
        passwords.add_password(None, urljoin(address, "/"), url.user, url.password)
    digest_handler = urllib.request.HTTPDigestAuthHandler(passwords)
    # It would send a wrong password six times, after which a camera locks the account.
    digest_handler.retried = 5  # type: ignore[attr-defined]
    # A proxy could not reach a camera on the local network, and would log a password in the query.
    proxy_handler = urllib.request.ProxyHandler({} if _is_local_host(urlsplit(address).hostname or "") else None)
    opener = urllib.request.build_opener(proxy_handler, urllib.request.HTTPBasicAuthHandler(passwords), digest_handler)
    try:
        return opener.open(address, timeout=TIMEOUT_S)
    except HTTPError as error:
        if error.fp:
            error.close()
        return create_status_error(url.name, error.code)
    except URLError as error:
        return create_connection_error(url.name, error.reason)
    except OSError as error:
        return create_connection_error(url.name, error)
    except (HTTPException, ValueError) as error:
        # The basic handler raises this for a digest challenge that the other handler has no password for.
        if "AuthHandler" in str(error):
            return create_status_error(url.name, HTTPStatus.UNAUTHORIZED)
        return StreamError(f"{url.name} sent no valid HTTP response. Check the scheme and the port.")


def _is_local_host(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(".local")
