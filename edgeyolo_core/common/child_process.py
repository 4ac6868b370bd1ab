"""Function calls in a child process, which can be cancelled and releases its imports and memory on exit."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any, Callable

from edgeyolo_core.common.errors import Cancelled, UserError

_POLL_INTERVAL_S = 0.05


def build_child_command(entry_point: Callable[[int], None], descriptor: int) -> list[str]:
    """Return the command that calls `entry_point(descriptor)` in a new interpreter with this one's `sys.path`."""
    # Not multiprocessing's Process: its spawn method runs the caller's main script again.
    name = entry_point.__name__
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {entry_point.__module__} import {name}; {name}({descriptor})"
    return [sys.executable, "-c", code, *map(str, sys.path)]


def run_in_child_process(
    task: str, function: Callable[..., Any], arguments: dict[str, Any], stop: threading.Event
) -> Any:
    """Return `function(**arguments)`, computed in a child process whose log records are forwarded to this one.

    Args:
        task: The subject of error messages, such as "Building the engine".
        function: A module-level function.
        arguments: Picklable keyword arguments.
        stop: Setting it kills the child.

    Raises:
        UserError: `function` raised `UserError` or `OSError`, or the child exited without a result.
        Cancelled: `stop` was set.
    """
    parent_end, child_end = Pipe()
    command = build_child_command(serve_request, child_end.fileno())
    # A new session shields the child from Ctrl-C, since the parent kills it. Its stdout is redirected to stderr,
    # because the parent's stdout may carry results.
    with parent_end, child_end, subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=2, pass_fds=[child_end.fileno()], start_new_session=True
    ) as child:
        child_end.close()
        try:
            parent_end.send((function, arguments))
            return _receive_result(task, parent_end, stop)
        except (EOFError, OSError):
            status = child.wait()
        finally:
            child.kill()
    if status == -signal.SIGKILL:
        raise UserError(f"{task} was terminated by signal 9, which usually means that the system ran out of memory.")
    if status < 0:
        raise UserError(f"{task} was terminated by signal {-status} ({signal.strsignal(-status)}).")
    raise UserError(f"{task} failed with status {status}; its output is above.")


def _receive_result(task: str, connection: Connection, stop: threading.Event) -> Any:
    # Not stop.wait(): a signal handler that set the event meanwhile would deadlock on its lock.
    while not stop.is_set():
        if not connection.poll(_POLL_INTERVAL_S):
            continue
        message_type, payload = connection.recv()
        if message_type == "result":
            return payload
        if message_type == "error":
            raise UserError(payload)
        logger_name, level, message = payload
        logging.getLogger(logger_name).log(level, "%s", message)
    raise Cancelled(task)


class _ForwardingHandler(logging.Handler):
    """Sends log records and the result to the parent over `connection`, from any thread."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._send_lock = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        self.send_message("log", (record.name, record.levelno, record.getMessage()))

    def send_message(self, message_type: str, payload: Any) -> None:
        with self._send_lock:
            self._connection.send((message_type, payload))


def serve_request(descriptor: int) -> None:
    """In the child process, receive one call on the connection `descriptor`, run it and send its result or error."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    handler = _ForwardingHandler(connection)
    core_logger = logging.getLogger("edgeyolo_core")
    core_logger.setLevel(logging.INFO)
    core_logger.propagate = False
    core_logger.addHandler(handler)
    function, arguments = connection.recv()
    try:
        handler.send_message("result", function(**arguments))
    except (UserError, OSError) as error:
        handler.send_message("error", str(error))


def _exit_with_parent() -> None:
    # The parent never writes to stdin, so the read returns when the parent exits, even if it is killed.
    os.read(0, 1)
    os._exit(1)
