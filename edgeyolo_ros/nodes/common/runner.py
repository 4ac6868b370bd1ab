"""Runs a node as a process: initialization, spinning, and shutdown within a deadline."""

from __future__ import annotations

import faulthandler
import logging
import os
import signal
import threading
import traceback
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Callable

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import Cancelled, UserError
from edgeyolo_ros.nodes.common.allocator import configure_allocator
from edgeyolo_ros.nodes.common.dds_profile import apply_default_profile

# A signal handler runs only when the executor's wait returns. This exceeds the nodes' timer periods, so it adds no
# wakeups.
_SPIN_TIMEOUT_S = 0.3
# Together with _SPIN_TIMEOUT_S, this stays below the documented shutdown time of 2 s.
_EXIT_TIMEOUT_S = 1.4
# Much longer than any library holds the GIL while it loads a model.
WATCHDOG_TIMEOUT_S = 60.0
# DDS discovery can take one 3 s announcement period.
DISCOVERY_TIMEOUT_S = 3.5


def run_node(name: str, description: str, argv: list[str], import_node_module: Callable[[str], ModuleType]) -> int:
    """Run a node until it finishes, fails, or receives SIGINT or SIGTERM.

    The node's module defines:

    - `SETTINGS`: the settings classes of its parameters.
    - `start_node(node, stop)`: returns an object with two methods. `process_pending_work()` is called after each
      spin, and re-raises the errors of other threads. `close()` returns whether those threads have exited.
    - `NODE_CLASS`, optional: the subclass of `rclpy.node.Node` to instantiate.
    - `PUBLISHES_IMAGES`, optional: see `apply_default_profile`.

    Args:
        name: The node's name.
        description: The summary that `--help` prints.
        argv: The command-line arguments, which are empty or start with `--ros-args`, `-h` or `--help`.
        import_node_module: Returns the node's module for `name`.

    Returns:
        The exit status: 1 after an error, and otherwise 0.

    Raises:
        UserError: `argv` is invalid.
    """
    shutdown = _ShutdownController()
    # Install the handlers before the imports, which dominate the startup time.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: shutdown.request_exit(0))
    configure_allocator()
    import rclpy
    from rclpy.executors import SingleThreadedExecutor

    module = import_node_module(name)
    if argv and argv[0] != "--ros-args":
        from edgeyolo_ros.nodes.common.parameters import format_parameter_help

        usage = f"usage: edgeyolo {name} --ros-args [-p NAME:=VALUE] [-r TOPIC:=TOPIC] [--params-file FILE]"
        if argv[0] not in ("-h", "--help"):
            raise UserError(f"{redact_credentials(argv[0])!r} must come after --ros-args.\n{usage}")
        print(f"{usage}\n\n{description}\n\n{format_parameter_help(module.SETTINGS)}")
        return 0

    with ExitStack() as cleanup:
        publishes_images = getattr(module, "PUBLISHES_IMAGES", False)
        node = create_node(rclpy, name, argv, cleanup, getattr(module, "NODE_CLASS", None), publishes_images)
        implementation = None
        threading.Thread(target=_run_watchdog, args=(shutdown.stop,), name="watchdog", daemon=True).start()
        try:
            implementation = module.start_node(node, shutdown.stop)
            executor = SingleThreadedExecutor()
            cleanup.callback(executor.shutdown)
            executor.add_node(node)
            while not shutdown.stop.is_set():
                executor.spin_once(timeout_sec=_SPIN_TIMEOUT_S)
                implementation.process_pending_work()
        except Cancelled:
            pass
        except (UserError, OSError) as error:
            node.get_logger().fatal(str(error))
            shutdown.request_exit(1)
        except Exception:  # noqa: BLE001 - a bug in this package or a library, so the traceback is logged
            node.get_logger().fatal(redact_credentials(traceback.format_exc()))
            shutdown.request_exit(1)
        shutdown.request_exit(0)
        have_threads_exited = implementation is None or implementation.close()
    if not have_threads_exited:
        # Interpreter finalization would tear down native libraries while a thread is still executing in them.
        os._exit(shutdown.exit_status)
    return shutdown.exit_status


class _ShutdownController:
    """Holds the stop event and the exit status of the process."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.exit_status = 0
        self._is_exit_requested = False

    def request_exit(self, exit_status: int) -> None:
        """Set `stop`, and force an exit with `exit_status` after `_EXIT_TIMEOUT_S`.

        Only the first call has an effect.
        """
        if self._is_exit_requested:
            return
        self._is_exit_requested = True
        self.exit_status = exit_status
        exit_timer = threading.Timer(_EXIT_TIMEOUT_S, os._exit, [exit_status])
        exit_timer.daemon = True
        exit_timer.start()
        self.stop.set()


def _run_watchdog(stop: threading.Event) -> None:
    """Dump all thread stacks and exit with status 1 if this thread cannot run for `WATCHDOG_TIMEOUT_S`.

    rclpy holds the GIL while it publishes. If DDS hangs there, no Python thread or signal handler can run.
    faulthandler's timer does not need the GIL.
    """
    while not stop.is_set():
        faulthandler.dump_traceback_later(WATCHDOG_TIMEOUT_S, exit=True)
        stop.wait(WATCHDOG_TIMEOUT_S / 10)
    faulthandler.cancel_dump_traceback_later()


def create_node(
    rclpy: Any, name: str, argv: list[str], cleanup: ExitStack, node_class: Any = None, publishes_images: bool = False
) -> Any:
    """Initialize ROS, create a node, and forward the log of `edgeyolo_core` to the node's logger.

    Args:
        rclpy: The `rclpy` module, which this module does not import at load time.
        name: The node's name.
        argv: The ROS command-line arguments.
        cleanup: Receives the callbacks that destroy the node and shut ROS down.
        node_class: Called with `name` to create the node. The default is `rclpy.create_node`.
        publishes_images: See `apply_default_profile`.

    Raises:
        UserError: ROS rejects `argv` or a parameter file that it names.
    """
    from edgeyolo_ros.nodes.common.rclpy_compatibility import (
        get_parameter_overrides,
        init_without_signal_handlers,
        replace_parameter_override,
    )
    from edgeyolo_ros.nodes.common.source_arguments import replace_source_arguments

    argv, sources = replace_source_arguments(argv)
    with apply_default_profile(publishes_images):
        try:
            init_without_signal_handlers(argv)
            cleanup.callback(rclpy.try_shutdown)
            node = (node_class or rclpy.create_node)(name)
        except Exception as error:  # The exception type for invalid arguments differs between distros.
            from edgeyolo_ros.common.params_file import check_params_files

            check_params_files(argv)
            raise UserError(f"ROS cannot start with the arguments {' '.join(argv)}: {error}") from error
    cleanup.callback(node.destroy_node)
    source = get_parameter_overrides(node).get("source")
    if source and isinstance(source.value, str) and source.value in sources:
        replace_parameter_override(node, "source", sources[source.value])
    log_handler = _RosLogHandler(node.get_logger())
    core_logger = logging.getLogger("edgeyolo_core")
    core_logger.setLevel(logging.INFO)
    core_logger.addHandler(log_handler)
    cleanup.callback(core_logger.removeHandler, log_handler)
    return node


def create_steady_timer(node: Any, period_s: float, callback: Callable[[], None]) -> Any:
    """Create a timer of `node` that calls `callback` every `period_s` seconds.

    It uses the steady clock, which keeps running when simulated time pauses or jumps.
    """
    from rclpy.clock import Clock, ClockType

    return node.create_timer(period_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))


class _RosLogHandler(logging.Handler):
    """Forwards Python log records to a ROS logger."""

    def __init__(self, ros_logger: Any) -> None:
        super().__init__()
        self._ros_logger = ros_logger

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy raises if one call site logs with two severities.
        if record.levelno >= logging.WARNING:
            self._ros_logger.warning(record.getMessage())
        else:
            self._ros_logger.info(record.getMessage())
