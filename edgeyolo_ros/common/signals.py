"""Graceful shutdown: converts SIGINT, SIGTERM and SIGHUP to an event that a loop polls between steps."""

from __future__ import annotations

import signal
import threading
from contextlib import contextmanager
from typing import Iterator


@contextmanager
def set_event_on_signals(stop: threading.Event) -> Iterator[threading.Event]:
    """Yield `stop`, which SIGINT, SIGTERM or SIGHUP sets inside the context. Restore the previous handlers on exit."""
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, SIGHUP must stay ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal_numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in signal_numbers}
    try:
        yield stop
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
