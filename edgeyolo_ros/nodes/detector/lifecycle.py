"""A lifecycle node from Humble on, with a plain node as the fallback on earlier distros."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from rclpy.node import Node

from edgeyolo_core.common.errors import UserError
from edgeyolo_ros.nodes.common.rclpy_compatibility import import_lifecycle_module, reject_unavailable_transitions

_lifecycle = import_lifecycle_module()


class ManagedNode(_lifecycle.LifecycleNode if _lifecycle else Node):  # type: ignore[misc]
    """A node that delegates its lifecycle transitions to the callbacks given to `start_lifecycle`."""

    def start_lifecycle(self, transition_callbacks: Mapping[str, Callable[[], None]], autostart: bool) -> None:
        """Register the transition callbacks and, with `autostart`, configure and activate the node.

        Args:
            transition_callbacks: A callback for each of configure, activate, deactivate, cleanup and shutdown.
            autostart: Whether to run the first two transitions now. Their exceptions propagate to the caller.

        Raises:
            UserError: `autostart` is false, and the distro has no lifecycle nodes.
        """
        self._transition_callbacks = transition_callbacks
        self._is_starting = True
        self._transition_error: Exception | None = None
        if not (_lifecycle or autostart):
            raise UserError("autostart is false, but rclpy has no lifecycle nodes before Humble. Set it to true.")
        if autostart:
            for transition in ("configure", "activate"):
                trigger = getattr(self, f"trigger_{transition}") if _lifecycle else transition_callbacks[transition]
                trigger()
                self.raise_if_failed()
        self._is_starting = False
        if _lifecycle:
            reject_unavailable_transitions(self)

    def raise_if_failed(self) -> None:
        """Re-raise the fatal exception of a transition callback, if any. rclpy would suppress it."""
        if self._transition_error:
            raise self._transition_error

    def on_configure(self, _: object) -> Any:
        """Run the `configure` callback."""
        return self._run_transition("configure")

    def on_activate(self, _: object) -> Any:
        """Run the `activate` callback."""
        return self._run_transition("activate")

    def on_deactivate(self, _: object) -> Any:
        """Run the `deactivate` callback."""
        return self._run_transition("deactivate")

    def on_cleanup(self, _: object) -> Any:
        """Run the `cleanup` callback."""
        return self._run_transition("cleanup")

    def on_shutdown(self, _: object) -> Any:
        """Run the `shutdown` callback."""
        return self._run_transition("shutdown")

    def _run_transition(self, transition: str) -> Any:
        try:
            self._transition_callbacks[transition]()
        except Exception as error:  # noqa: BLE001 - re-raised by raise_if_failed()
            # This failure is not fatal, since the lifecycle manager can set another model and retry.
            if transition == "configure" and isinstance(error, (UserError, OSError)) and not self._is_starting:
                self.get_logger().error(f"Cannot configure: {error}")
            else:
                self._transition_error = error
            return _lifecycle.TransitionCallbackReturn.FAILURE
        return _lifecycle.TransitionCallbackReturn.SUCCESS
