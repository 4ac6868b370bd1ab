"""Runs subscription callbacks on a dedicated thread, bypassing the executor.

For each message, rclpy's executor enumerates the node's roughly 40 entities twice while it holds the GIL, which takes
as long as receiving a 720p frame. At 720p with a zero-cost network, the public alternatives are slower than this
thread: a second executor on a separate node adds 10% median latency and 12% CPU time per frame, and the node's own
executor adds 13% and 22%.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import Any, Callable

from rclpy.callback_groups import CallbackGroup
from rclpy.node import Node

from edgeyolo_ros.nodes.common import rclpy_compatibility


class _ExcludedCallbackGroup(CallbackGroup):
    """A callback group whose entities the executor never waits on."""

    def can_execute(self, entity: object) -> bool:
        return False


class SubscriptionThread:
    """Owns subscriptions of `node` and runs their callbacks on one thread. On Foxy, the executor runs them.

    `create_subscription` and `destroy_subscription` mirror those of `Node`. Call them on the executor's thread.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._callback_group = _ExcludedCallbackGroup()
        self._subscriptions: tuple[Any, ...] = ()
        self._guard_condition = node.create_guard_condition(lambda: None, self._callback_group)
        self._is_running = rclpy_compatibility.HAS_WAIT_SET
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._receive_messages, name="receive", daemon=True)

    def start(self) -> None:
        """Start the thread that runs the callbacks."""
        self._thread.start()

    def create_subscription(self, message_type: type, topic: str, callback: Callable[..., None], qos: Any) -> Any:
        """Subscribe to `message_type` on `topic` with `qos`.

        `callback` receives the message and, except on Foxy, a dict of its DDS metadata.
        """
        callback_group = self._callback_group if rclpy_compatibility.HAS_WAIT_SET else None
        subscription = self._node.create_subscription(message_type, topic, callback, qos, callback_group=callback_group)
        self._subscriptions += (subscription,)
        self._guard_condition.trigger()
        return subscription

    def destroy_subscription(self, subscription: Any) -> None:
        """Destroy `subscription`. rclpy defers the destruction until the thread has stopped waiting on it."""
        self._subscriptions = tuple(other for other in self._subscriptions if other is not subscription)
        self._node.destroy_subscription(subscription)
        self._guard_condition.trigger()

    def raise_if_failed(self) -> None:
        """Re-raise the exception that ended the thread, if any."""
        if self._error:
            raise self._error

    def close(self, timeout_s: float) -> bool:
        """Stop the thread and return whether it exited within `timeout_s`."""
        self._is_running = False
        self._guard_condition.trigger()
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _receive_messages(self) -> None:
        try:
            while self._is_running:
                subscriptions = self._subscriptions
                should_continue = partial(self._should_keep_waiting, subscriptions)
                rclpy_compatibility.dispatch_messages(self._node, subscriptions, self._guard_condition, should_continue)
        except BaseException as error:  # noqa: BLE001 - re-raised by raise_if_failed()
            self._error = error

    def _should_keep_waiting(self, subscriptions: tuple[Any, ...]) -> bool:
        return self._is_running and subscriptions is self._subscriptions
