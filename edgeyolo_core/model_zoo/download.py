"""HTTP downloads with a progress bar."""

from __future__ import annotations

import threading
from pathlib import Path

from edgeyolo_core.common.atomic_write import translate_write_errors
from edgeyolo_core.common.errors import Cancelled
from edgeyolo_core.common.progress_bar import ProgressBar

_TIMEOUT_S = 30
_CHUNK_BYTES = 1 << 16


def download_file(url: str, destination: Path, stop: threading.Event) -> None:
    """Append the content of `url` to `destination`.

    Raises:
        OSError: The request failed, or the response is shorter than its Content-Length.
        WriteError: `destination` cannot be written.
        Cancelled: `stop` was set.
    """
    # Imported here, since it and TLS would slow the start of every detector.
    import urllib.request

    with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response:
        expected_bytes = int(response.headers.get("Content-Length", 0))
        received_bytes = 0
        with ProgressBar(
            total=expected_bytes or None, desc=url.rpartition("/")[2], unit="B", unit_scale=True, mininterval=0.5
        ) as progress_bar:
            while chunk := response.read(_CHUNK_BYTES):
                if stop.is_set():
                    raise Cancelled(url)
                # Closed after each chunk, so that a full disk is reported as a write error and not a network error.
                with translate_write_errors(destination), open(destination, "ab") as file:
                    received_bytes += file.write(chunk)
                progress_bar.update(len(chunk))
    if received_bytes < expected_bytes:
        raise OSError(f"the connection closed after {received_bytes} of {expected_bytes} bytes")
